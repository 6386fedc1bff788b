#pragma once

#include "floats.cuh"
#include "ops/levels.hpp"

// What the kernels that write and read calibrated rows share.
namespace kvpress::cuda {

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
