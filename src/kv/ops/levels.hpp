#pragma once

#include <array>
#include <cstdint>

// The numbers behind calibrated rows, which kernels share with their twins.
namespace kvpress::ops {

/// The rows of a head's calibration, which is [3, dim], bfloat16. Values have no balance.
enum CalibrationRow : int64_t { key_centre, key_balance, value_centre, calibration_rows };

/// The largest power of two that divides `dim`.
constexpr int64_t hadamard_block(int64_t dim) { return dim & -dim; }

// Lloyd-Max levels for a unit normal distribution, as multiples of level_step(). Whole numbers that fit a byte let a
// kernel look them up with one shuffle.
inline constexpr std::array<int8_t, 4> two_bit_levels{-70, -21, 21, 70};
inline constexpr std::array<int8_t, 8> three_bit_levels{-99, -62, -35, -11, 11, 35, 62, 99};
inline constexpr std::array<int8_t, 16> four_bit_levels{-126, -95, -74, -58, -43, -30, -18, -6,
                                                        6,    18,  30,  43,  58,  74,  95,  126};

template <int Bits>
constexpr auto narrow_levels() {
  if constexpr (Bits == 2) {
    return two_bit_levels;
  } else if constexpr (Bits == 3) {
    return three_bit_levels;
  } else {
    return four_bit_levels;
  }
}

/// Eight bits have even levels: the code less this.
inline constexpr float middle_of_eight_bits = 127.5F;

constexpr float level_step(int64_t bits) { return bits == 8 ? 1.0F / 32 : 1.0F / 46; }

}  // namespace kvpress::ops
