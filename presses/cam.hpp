#pragma once

#include <kvpress/presses/decoding.hpp>

namespace kvpress {

/// CaM, cache merging: before a decoding compression, the best of the evicted values are spread over the survivors that
/// follow them, each with a chance that grows with the attention it got. https://openreview.net/forum?id=LCTmppB165
struct CAMPress : Press<CAMPress, DecodingPress> {
  static constexpr std::string_view name = "cam";
  static constexpr std::string_view summary = "decoding, with evicted values merged into their successors";
  int64_t merge_budget = 32;

  explicit CAMPress(AnyBudgeted base = {}) { base_press = std::move(base); }

  static void options(auto& self, auto&& option) {
    DecodingPress::options(self, option);
    option("merge_budget", self.merge_budget, "survivors that share an evicted value", Range{1, 1 << 16});
  }

  void validate() const override {
    DecodingPress::validate();
    if (selector() == nullptr) refuse(std::string(base_press->press_name()) + " does more than select entries");
  }

  Needs needs() const override {
    Needs own{.queries = 1};
    own.include(base_press->needs());
    return own;
  }

  void after_attention(Layer& layer) const override {
    layer.set_column(name, layer.column(name) + scoring::attention_from_newest(layer));
    DecodingPress::after_attention(layer);
  }

 protected:
  void shrink(Layer& layer, Budget wanted) const override {
    const Budget own = selector()->layer_budget(layer, wanted);
    if (!layer.exceeds(own)) return;
    Selection selection = selector()->select(layer, own);
    // A plain scorer decides for all heads together, as published. A head-wise press keeps its own choice.
    if (dynamic_cast<const Scorer*>(selector()) != nullptr)
      selection.scores = scoring::mean_by_position(layer, selection.scores);
    const at::Tensor mask = scoring::mask(layer, selection);
    const at::Tensor visible = layer.positions() >= layer.first_visible();
    const std::vector<at::Tensor> stays = scoring::unpack(layer, mask & visible);
    const std::vector<at::Tensor> goes = scoring::unpack(layer, ~mask & visible);
    const std::vector<at::Tensor> scores = scoring::unpack(layer, selection.scores);
    const std::vector<at::Tensor> attention = scoring::unpack(layer, layer.column(name));
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const at::Tensor kept = stays[head].nonzero().squeeze(1);
      const at::Tensor evicted = goes[head].nonzero().squeeze(1);
      if (kept.numel() == 0 || evicted.numel() == 0) continue;
      const at::Tensor order = scores[head].index_select(0, evicted).argsort(/*stable=*/true, 0);
      const at::Tensor sources = evicted.index_select(0, order.slice(0, -layer.state().counter("steps")));
      editing::set_values(layer, head, merged(layer.view(head), kept, sources, attention[head]));
    }
    layer.keep(mask);
  }

 private:
  const Selector* selector() const { return dynamic_cast<const Selector*>(base_press.get()); }

  at::Tensor merged(const LayerView& head, const at::Tensor& kept, const at::Tensor& sources,
                    const at::Tensor& attention) const {
    const at::Tensor slots = at::searchsorted(kept, sources).unsqueeze(1) + at::arange(merge_budget, kept.options());
    const at::Tensor exists = slots < kept.size(0);  // [sources, merge_budget]
    const at::Tensor targets = kept.take(slots.clamp_max(kept.size(0) - 1));
    const at::Tensor counts = exists.sum(1, true).clamp_min(1);
    const at::Tensor chance =
        attention.take(sources).unsqueeze(1) * counts / (attention.take(targets) * exists).sum(1, true);
    const at::Tensor draws = upload(at::rand(chance.sizes(), head.generator(), at::kFloat), chance.device());
    const at::Tensor values = head.values()[0];
    const at::Tensor shares =
        ((draws < chance) * exists / counts).unsqueeze(2) * values.index_select(0, sources).unsqueeze(1);
    return add_rows(values, targets.flatten(), shares.flatten(0, 1));
  }
};

}  // namespace kvpress
