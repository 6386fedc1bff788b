#pragma once

#include <kvpress/press/fitting.hpp>
#include <kvpress/presses/kvzip.hpp>

namespace kvpress {

/// Attention Matching: `press` chooses the entries. Each then gets a logit bias and a new value, fitted so that
/// attention gives what the whole context gave while the model repeated it. https://arxiv.org/abs/2602.16284
struct AttentionMatchingPress : Press<AttentionMatchingPress, WholeContextPress> {
  static constexpr std::string_view name = "attention_matching";
  static constexpr std::string_view summary = "fits the biases and values of the entries that a press keeps";
  AnyBudgeted press;
  int64_t chunk_length = 1024;

  explicit AttentionMatchingPress(AnyBudgeted inner = KVzipPress()) : press(std::move(inner)) {}

  static void options(auto& self, auto&& option) {
    option("press", self.press, "chooses the entries");
    option("chunk_length", self.chunk_length, "the most tokens that are fitted together", Range{16, 4096});
  }

  void validate() const override {
    const Schedule when = press->schedule();
    const bool only_chooses = selector() != nullptr || dynamic_cast<const WholeContextPress*>(press.get()) != nullptr;
    const bool edits = press->press_name() == name || press->press_name() == "restorekv";
    if (!only_chooses || edits || !when.context || when.decoding || when.question)
      refuse(std::string(press->press_name()) + " does not just choose among the entries of a context");
  }

  /// A selector needs the context's own step, but nothing may go before the model has read the context again.
  void after_attention(Layer& layer) const override {
    const std::optional<Budget> wanted = target();
    if (selector() == nullptr || !wanted || !layer.exceeds(*wanted)) return;
    const Budget own = selector()->layer_budget(layer, *wanted);
    layer.state().set(std::string(name), layer.exceeds(own) ? scoring::mask(layer, selector()->select(layer, own))
                                                            : at::ones_like(layer.positions(), at::kBool));
  }

  void compress_context(Runner& runner, Budget wanted) const override {
    std::vector<Edit> edits;
    for (const at::Tensor& mask : choose(runner, wanted))
      edits.push_back({mask.cpu().view({runner.layers()[edits.size()].heads(), -1})});
    for (const fitting::EntryRange& chunk : fitting::open_entries(runner).split(chunk_length)) {
      auto edit = edits.begin();
      runner.probe_each(fitting::rereading_probes(runner, chunk), [&](const Layer& layer, const ProbeQueries& probes) {
        fit_chunk(layer, probes, chunk, *edit++);
      });
    }
    for (size_t i = 0; i < edits.size(); ++i) apply(edits[i], runner.layers()[i]);
  }

 private:
  /// What is to become of a layer. The lists have an element for each fit.
  struct Edit {
    at::Tensor mask;               ///< [heads, entries], on the CPU
    std::vector<at::Tensor> rows;  ///< The fitted entries' places in a packed tensor, on the CPU
    std::vector<at::Tensor> biases;
    std::vector<at::Tensor> values;
  };

  const Selector* selector() const { return dynamic_cast<const Selector*>(press.get()); }

  /// A packed mask for each layer.
  std::vector<at::Tensor> choose(Runner& runner, Budget wanted) const {
    if (selector() == nullptr)
      return runner.rehearse([&] { static_cast<const WholeContextPress&>(*press).compress_context(runner, wanted); });
    std::vector<at::Tensor> masks;
    for (Layer& layer : runner.layers()) {
      masks.push_back(layer.state().tensor(std::string(name)));
      layer.state().erase(std::string(name));
    }
    return masks;
  }

  static void fit_chunk(const Layer& layer, const ProbeQueries& all_probes, fitting::EntryRange chunk, Edit& edit) {
    constexpr int64_t queries_for_an_entry = 3;
    constexpr double caution = 0.01;  // The press did not choose by these queries.
    const LayerView all = layer.views().front();
    const int64_t sinks = chunk.begin == 0 ? 1 : 0;
    const ProbeQueries probes = fitting::for_chunk(all_probes, all, chunk);
    const LayerView own = all.slice(chunk.begin, chunk.end, 0);
    const at::Tensor keys = own.keys();
    const at::Tensor values = own.values();
    const at::Tensor rows = at::arange(chunk.begin, chunk.end) + at::arange(all.heads()).unsqueeze(1) * all.entries();
    for (const fitting::EntryRange& heads : fitting::head_batches(layer)) {
      const auto part = [&](const at::Tensor& by_head) { return by_head.slice(0, heads.begin, heads.end); };
      const at::Tensor stays = part(edit.mask).slice(1, chunk.begin, chunk.end);
      const fitting::Survivors kept(stays, layer.device());
      if (kept.empty()) continue;
      const fitting::ChunkAttention attention({part(probes.queries), part(probes.elsewhere)}, part(keys), sinks);
      const fitting::AttentionTarget target = attention.target(part(values), queries_for_an_entry * chunk.size());
      const fitting::FittedEntries fitted =
          fitting::fit(target, kept.of(part(keys)), kept.of(part(values)), kept.is_real(), caution);
      edit.rows.push_back(part(rows).masked_select(stays));
      edit.biases.push_back(kept.packed(fitted.bias));
      edit.values.push_back(kept.packed(fitted.values));
    }
  }

  static void apply(const Edit& edit, Layer& layer) {
    if (!edit.rows.empty()) {
      const LayerView all = layer.views().front();
      const at::Tensor packed_rows = at::cat(edit.rows);
      editing::set_value_rows(layer, packed_rows, at::cat(edit.values));
      const at::Tensor rows = upload(packed_rows, layer.device());
      const at::Tensor zeros = at::zeros({all.heads() * all.entries()}, all.options());
      editing::set_logit_bias(layer, zeros.index_copy(0, rows, at::cat(edit.biases)));
    }
    layer.keep(upload(edit.mask.flatten(), layer.device()));
  }
};

}  // namespace kvpress
