#pragma once

#include "floats.cuh"
#include "ops/levels.hpp"

// What the kernels that write and read calibrated rows share.
namespace kvpress::cuda {

constexpr int narrow_widths = 3;
constexpr int most_narrow_levels = 16;
constexpr float eight_bit_step = ops::level_step(8);

/// The levels of codes with 2, 3 and 4 bits.
struct Levels {
  float of_bits[narrow_widths][most_narrow_levels];

  __device__ const float* of(int bits) const { return of_bits[bits - 2]; }
};

constexpr Levels narrow_levels() {
  Levels levels{};
  const auto fill = [&](int bits, const auto& steps) {
    for (size_t code = 0; code < steps.size(); ++code)
      levels.of_bits[bits - 2][code] = static_cast<float>(steps[code]) * ops::level_step(bits);
  };
  fill(2, ops::two_bit_levels);
  fill(3, ops::three_bit_levels);
  fill(4, ops::four_bit_levels);
  return levels;
}

/// This lane's channels of one row of a head's `calibration` ([3, dim], bfloat16).
__device__ inline Eight calibration_row(const uint16_t* calibration, ops::CalibrationRow row, int channel, int dim) {
  return load_eight(reinterpret_cast<const std::byte*>(calibration), RowType::bfloat16, row * dim + channel,
                    dim - channel);
}

/// As ops::hadamard, for a vector that neighbouring lanes hold. The whole warp must call it.
__device__ inline void hadamard(Eight& vector, int dim) {
  const int block = dim & -dim;
#pragma unroll
  for (int distance = 1; distance < lane_channels; distance *= 2) {
#pragma unroll
    for (int c = 0; c < lane_channels; ++c) {
      if (distance >= block || (c & distance) != 0) continue;
      const float sum = vector[c] + vector[c + distance];
      vector[c + distance] = vector[c] - vector[c + distance];
      vector[c] = sum;
    }
  }
  for (int lanes = 1; lanes * lane_channels < block; lanes *= 2) {
    const float own_sign = (threadIdx.x & lanes) != 0 ? -1 : 1;
    for (float& channel : vector.channels) channel = __shfl_xor_sync(all_lanes, channel, lanes) + own_sign * channel;
  }
  const float size = 1 / sqrtf(static_cast<float>(block));
  for (float& channel : vector.channels) channel *= size;
}

}  // namespace kvpress::cuda
