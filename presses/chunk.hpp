#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

namespace detail {

/// How many leading entries are out of the sliding window in all of the view's heads.
inline int64_t expired_entries(const Layer& layer, const LayerView& view) {
  if (layer.first_visible() == 0) return 0;
  return (view.positions() < layer.first_visible()).sum(1).min().item<int64_t>();
}

/// [heads, entries], bool: the protected entries, and the rest of the view's budget shared among chunks by their
/// length. `choose` gives such a mask for one chunk's view and its first entry.
inline at::Tensor choose_by_chunk(const Layer& layer, const LayerView& view, int64_t chunk_length, const auto& choose) {
  const int64_t first = std::max(layer.protected_entries(), expired_entries(layer, view));
  const int64_t entries = view.entries() - first;
  const int64_t kept = std::min(entries, view.kept() - layer.protected_entries());
  const at::Tensor leading = at::arange(first, view.options().dtype(at::kLong)) < layer.protected_entries();
  std::vector<at::Tensor> masks{leading.expand({view.heads(), first})};
  for (int64_t begin = 0; begin < entries; begin += chunk_length) {
    const int64_t end = std::min(entries, begin + chunk_length);
    // Rounding the running total meets the budget exactly, and rounding it up gives the sinks' chunk its share first.
    const auto up_to = [&](int64_t count) { return (kept * count + entries - 1) / entries; };
    masks.push_back(choose(view.slice(first + begin, first + end, up_to(end) - up_to(begin)), first + begin));
  }
  return at::cat(masks, 1);
}

/// A selection of exactly the entries that a packed mask marks, of which each head has its budget.
inline Selection selection_of(const Layer& layer, const at::Tensor& mask, Budget wanted, std::string_view source) {
  return {.scores = mask.to(at::kFloat), .quotas = scoring::quotas(layer, {}, wanted), .source = source};
}

}  // namespace detail

/// Scores and compresses each chunk of the context on its own, so that every part keeps its share.
struct ChunkPress : Press<ChunkPress, detail::ScorerWrapper<Selector>> {
  static constexpr std::string_view name = "chunk";
  static constexpr std::string_view summary = "applies a scorer to each chunk on its own";
  int64_t chunk_length = 1024;

  explicit ChunkPress(AnyScorer scorer = {}) { press = std::move(scorer); }

  static void options(auto& self, auto&& option) {
    option("press", self.press, "the scorer");
    option("chunk_length", self.chunk_length, "entries in a chunk", Range::at_least(1));
  }

  Needs needs() const override { return BasePress::needs().for_slices(); }

  Selection select(const Layer& layer, Budget wanted) const override {
    bool is_first = true;
    const auto choose = [&](const LayerView& chunk, int64_t /*first*/) {
      const Pins pins = chunk.pins(*press);
      // The last chunk may be too short to say anything about the settings.
      if (is_first) detail::check_pins(layer, *press, pins, chunk.kept());
      is_first = false;
      return chunk.best(chunk.score(*press), pins, chunk.kept());
    };
    const auto mask_of = [&](const LayerView& view) {
      return detail::choose_by_chunk(layer, view, chunk_length, choose);
    };
    return detail::selection_of(layer, scoring::pack(layer, mask_of, wanted), wanted, name);
  }
};

}  // namespace kvpress
