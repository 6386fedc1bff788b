#pragma once

#include <cstdint>

// How the CPU holds a model's matrices. They are cut into panels of `panel_rows` rows, which lie side by side in a
// vector's lanes. A product then needs no sum across lanes, and one layout serves one token or thousands, and every
// instruction set. Rows are padded with zeros to whole panels, and channels to whole spans.
namespace kvpress::ops {

/// The quantized types hold exactly the numbers of GGUF's types of the same names.
enum class WeightType { float32, bfloat16, float16, q8_0, q4_0, q5_0, q4_k, q5_k, q6_k };

constexpr int64_t panel_rows = 16;
constexpr int64_t block_channels = 32;
/// The codes of four neighbouring channels, a quad, share a lane.
constexpr int64_t block_quads = block_channels / 4;
/// A 32-bit word for each of a panel's rows.
constexpr int64_t line_bytes = 4 * panel_rows;

/// A panel is a series of spans. A span is a header and then its blocks, each of `bits` lines.
///
/// - Floats have no header and go channel by channel, but a bfloat16 word holds two neighbouring channels.
/// - A quantized weight is scale × (code − zero) − minimum. The header has a float16 scale for each row, and then
///   perhaps a float16 minimum. In a span of several groups, a signed byte for each group and row multiplies each.
/// - Codes of 8 bits fill a line for each quad. Otherwise the first four lines hold the low four bits of two quads
///   each, and the rest hold the higher bits of one quad after another, from a byte's lowest bit up.
struct WeightLayout {
  int64_t bits = 0;
  int64_t span = block_channels;
  int64_t group = block_channels;  ///< The channels that share a scale
  int64_t zero = 0;
  bool has_minimums = false;

  constexpr bool is_quantized() const { return bits <= 8; }
  constexpr bool has_factors() const { return span > group; }
  constexpr int64_t blocks() const { return span / block_channels; }
  constexpr int64_t terms() const { return has_minimums ? 2 : 1; }

  // Places in a span. `term` is 0 for the scales and 1 for the minimums.
  constexpr int64_t term_offset(int64_t term) const { return 2 * panel_rows * term; }
  constexpr int64_t factor_offset(int64_t term, int64_t group_index) const {
    return term_offset(terms()) + (term * span / group + group_index) * panel_rows;
  }
  constexpr int64_t block_offset(int64_t block) const {
    const int64_t header = has_factors() ? factor_offset(terms(), 0) : term_offset(terms());
    return (is_quantized() ? header : 0) + block * bits * line_bytes;
  }

  constexpr int64_t span_bytes() const { return block_offset(blocks()); }
  constexpr int64_t spans(int64_t columns) const { return (columns + span - 1) / span; }
  constexpr int64_t panel_bytes(int64_t columns) const { return spans(columns) * span_bytes(); }
};

constexpr WeightLayout layout_of(WeightType type) {
  switch (type) {
    case WeightType::float32:
      return {.bits = 32};
    case WeightType::q8_0:
      return {.bits = 8, .zero = 128};
    case WeightType::q4_0:
      return {.bits = 4, .zero = 8};
    case WeightType::q5_0:
      return {.bits = 5, .zero = 16};
    case WeightType::q4_k:
      return {.bits = 4, .span = 256, .has_minimums = true};
    case WeightType::q5_k:
      return {.bits = 5, .span = 256, .has_minimums = true};
    case WeightType::q6_k:
      return {.bits = 6, .span = 256, .group = 16, .zero = 32};
    default:
      return {.bits = 16};
  }
}

}  // namespace kvpress::ops
