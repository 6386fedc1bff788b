#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/cached_heads.hpp>
#include <kvpress/ops/calibration.hpp>

#include "ops/levels.hpp"

// The rest of calibration, which only the library needs.
namespace kvpress::ops {

/// calibrate() for packed `keys` and `values` ([entries, dim], contiguous) of heads with these `lengths`. A GPU reads
/// them as they are.
at::Tensor calibrate_packed(const at::Tensor& keys, const at::Tensor& values, std::span<const int64_t> lengths,
                            const at::Tensor& query_sizes);

/// Exact keys or values, and how a part stores them.
struct HeadsToEncode {
  at::Tensor vectors;  ///< [rows, dim], contiguous
  std::span<const Segment> heads;
  at::Tensor calibration;  ///< [heads, 3, dim]
  bool are_keys = true;
  RowFormat format;
};

/// Writes each head to its place, which is as long, in a plane of calibrated `rows`. A GPU makes no copy on the way.
void encode_heads(const HeadsToEncode& heads, const at::Tensor& rows, std::span<const Segment> places);

/// [entries, 3, dim], so that ragged heads take one pass.
at::Tensor calibration_by_entry(const at::Tensor& calibration, std::span<const int64_t> lengths);

/// Float32 [..., dim], turned by an orthonormal Hadamard matrix in blocks of hadamard_block(dim). Its own inverse.
at::Tensor hadamard(const at::Tensor& vectors);

// Float32 [rows, dim]: what a part in any format stands for. May be its own plane. Rows outside the heads are
// arbitrary.
at::Tensor plain_keys(const CachedHeads& part);
at::Tensor plain_values(const CachedHeads& part);

/// Float32 [2^bits], rising, for channels with a root mean square of 1.
at::Tensor levels_of(RowFormat format, at::Device device);
/// Int64: the code of the level that is nearest to each of `values`.
at::Tensor nearest_codes(const at::Tensor& values, const at::Tensor& levels);
/// Calibrated rows from their `codes` ([..., dim], int64) and `scales` ([..., 1]). A channel is scale × level.
at::Tensor pack_calibrated(const at::Tensor& codes, const at::Tensor& scales, RowFormat format);

namespace reference {
// encode_rows() and decode_rows() for quantized rows, in plain ATen calls.
at::Tensor encode_calibrated(const at::Tensor& vectors, RowFormat format);
at::Tensor decode_calibrated(const at::Tensor& rows, RowFormat format);
}  // namespace reference

}  // namespace kvpress::ops
