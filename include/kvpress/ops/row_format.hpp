#pragma once

#include <cstdint>

namespace kvpress {

/// How the numbers of a key or a value are stored.
enum class RowType { float32, bfloat16, float16, int8, int4, int3, int2 };

/// The bytes of one key or value. A quantized row has one of three layouts:
///
/// - int8: a float32 scale for each 64 channels, then a signed byte for each channel.
/// - int4: a bfloat16 scale and minimum for each 32 channels, then 16 bytes for each 32: low nibbles first.
/// - Calibrated, as int3 and int2 always are: a code for each channel as one stream of bits, lowest first, padded to a
///   multiple of 16 channels, and then one bfloat16 scale. A code names a level of the best quantizer for a normal
///   distribution, which is what calibration makes of the channels. In 8 bits the levels are even: (code − 127.5) / 32.
struct RowFormat {
  static constexpr int64_t int8_group = 64;
  static constexpr int64_t int4_group = 32;

  RowType type = RowType::float32;
  int64_t dim = 0;
  bool calibrated = type == RowType::int3 || type == RowType::int2;

  /// Of a channel, without the scales.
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
  /// The channels that share a scale, and the scales of a row, if it is not calibrated.
  constexpr int64_t group() const { return type == RowType::int8 ? int8_group : int4_group; }
  constexpr int64_t groups() const { return quantized() ? (dim + group() - 1) / group() : 0; }

  constexpr int64_t bytes() const {
    if (!quantized()) return dim * bits() / 8;
    if (calibrated) return (dim + 15) / 16 * 2 * bits() + 2;
    return type == RowType::int8 ? 4 * groups() + (dim + 15) / 16 * 16 : 20 * groups();
  }

  bool operator==(const RowFormat&) const = default;
};

}  // namespace kvpress
