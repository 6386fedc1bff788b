#pragma once

#include <cstdint>

namespace kvpress {

/// How the numbers of a key or a value are stored.
enum class RowType { float32, bfloat16, float16, int8, int4, int3, int2 };

/// The bytes of one key or value. A quantized row has a code for each channel as one stream of bits, lowest first,
/// padded to a multiple of 16 channels, and then one bfloat16 scale. A code names a level of the best quantizer for a
/// normal distribution, which is what calibration makes of the channels. In 8 bits the levels are even:
/// (code − 127.5) / 32.
struct RowFormat {
  RowType type = RowType::float32;
  int64_t dim = 0;

  /// Of a channel, without the scale.
  constexpr int64_t bits() const {
    switch (type) {
      case RowType::float32:
        return 32;
      case RowType::int8:
        return 8;
      case RowType::int4:
        return 4;
      case RowType::int3:
        return 3;
      case RowType::int2:
        return 2;
      default:
        return 16;
    }
  }

  constexpr bool quantized() const { return bits() <= 8; }
  constexpr int64_t bytes() const { return quantized() ? (dim + 15) / 16 * 2 * bits() + 2 : dim * bits() / 8; }

  bool operator==(const RowFormat&) const = default;
};

}  // namespace kvpress
