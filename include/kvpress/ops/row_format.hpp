#pragma once

#include <cstdint>

namespace kvpress {

/// How the numbers of a key or a value are stored.
enum class RowType {
  float32,
  bfloat16,
  float16,
  int8,  ///< A float32 scale for each 64 channels, then a signed byte for each channel.
  int4,  ///< A bfloat16 scale and minimum for each 32 channels, then 16 bytes for each 32: low nibbles first.
};

struct RowFormat {
  static constexpr int64_t int8_group = 64;
  static constexpr int64_t int4_group = 32;

  RowType type = RowType::float32;
  int64_t dim = 0;

  constexpr bool quantized() const { return type == RowType::int8 || type == RowType::int4; }
  constexpr int64_t group() const { return type == RowType::int8 ? int8_group : int4_group; }
  constexpr int64_t groups() const { return quantized() ? (dim + group() - 1) / group() : 0; }

  constexpr int64_t bytes() const {
    if (type == RowType::int8) return 4 * groups() + (dim + 15) / 16 * 16;
    if (type == RowType::int4) return 20 * groups();
    return dim * (type == RowType::float32 ? 4 : 2);
  }

  bool operator==(const RowFormat&) const = default;
};

}  // namespace kvpress
