#pragma once

#include <kvpress/press/fitting.hpp>
#include <kvpress/press/rereading.hpp>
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

  Schedule schedule() const override { return {.whole_context = true, .working_copies = 0.5}; }
  int64_t revision() const override { return 1; }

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
    int64_t held_bytes = 0;
    for (const TokenRange chunk : fitting::open_range(runner).split(chunk_length)) {
      auto edit = edits.begin();
      const auto probes = fitting::rereading_probes(runner.prompt(), fitting::text_to_reread(runner, chunk));
      runner.probe_each(probes, chunk, [&](const Layer& layer, const ProbeQueries& asked) {
        runner.hold(held_bytes += fit_chunk(runner, layer, asked, chunk, *edit++));
      });
    }
    for (size_t i = 0; i < edits.size(); ++i) apply(std::exchange(edits[i], {}), runner.layers()[i]);
    runner.hold(0);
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

  /// Returns the bytes that it has added to `edit`.
  static int64_t fit_chunk(Runner& runner, const Layer& layer, const ProbeQueries& probes, TokenRange chunk,
                           Edit& edit) {
    using namespace fitting;
    constexpr int64_t queries_for_an_entry = 3;
    constexpr Caution caution{.of_sparse_heads = 0.01};  // The press did not choose by these queries.
    const at::Tensor rows = at::arange(edit.mask.numel()).view_as(edit.mask);
    const auto in_chunk = [&](const at::Tensor& by_entry) {
      return by_entry.narrow(1, chunk.first - runner.range().first, chunk.size()).flatten();
    };
    const Entries all = runner.entries(layer, chunk);
    const Entries kept = all.selected(in_chunk(edit.mask));
    const int64_t queries = std::min(probes.queries.size(1), queries_for_an_entry * chunk.size());
    const AttentionTarget target = AttentionTarget::empty(layer.heads(), queries, all.keys.size(1), layer.device());
    study_attention(runner, probes, HeadBatch::of_all(all.lengths(layer.heads()), layer.device()).padded(all),
                    chunk.first == 0 ? 1 : 0, layer.format().type == RowType::bfloat16, target);

    const at::Tensor biases = at::empty(kept.ids.sizes(), target.mass.options());
    const std::vector<HeadBatch> batches = HeadBatch::cut(kept.lengths(layer.heads()), queries, layer.device());
    for_each_job(runner, layer.device(), std::ssize(batches), [&](int64_t job) {
      PaddedEntries entries = batches[job].padded(kept);
      fit(batches[job].own(target), entries, caution);
      batches[job].put(biases, entries.bias);
      batches[job].put(kept.values, entries.values);
    });
    edit.rows.push_back(in_chunk(rows).masked_select(in_chunk(edit.mask)));
    edit.biases.push_back(biases);
    edit.values.push_back(kept.values);
    return static_cast<int64_t>(kept.values.nbytes() + biases.nbytes());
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
