#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Scores and compresses each chunk of the context on its own, so that every part keeps its share.
struct ChunkPress : Press<ChunkPress, ScorerWrapper<Selector>> {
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
      if (is_first) scoring::check_pins(layer, *press, pins, chunk.kept());
      is_first = false;
      return chunk.best(chunk.score(*press), pins, chunk.kept());
    };
    const auto mask_of = [&](const LayerView& view) {
      return scoring::choose_by_chunk(layer, view, chunk_length, choose);
    };
    return scoring::selection_of(layer, scoring::pack(layer, mask_of, wanted), wanted, name);
  }
};

}  // namespace kvpress
