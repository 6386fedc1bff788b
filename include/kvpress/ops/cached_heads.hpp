#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/row_format.hpp>
#include <kvpress/ops/segment.hpp>
#include <optional>
#include <span>

namespace kvpress::ops {

/// One part of a cache in one layer, as kernels see it. The tensors are contiguous.
struct CachedHeads {
  at::Tensor keys;       ///< [rows, ...], as from empty_rows()
  at::Tensor values;     ///< Likewise
  at::Tensor positions;  ///< [rows], int32, rising within a head
  std::span<const Segment> heads;
  RowFormat format;  ///< Only a sealed part in attention() may be quantized.
  /// Promises that no head's positions have gaps. A GPU then has a quicker kernel for sliding windows.
  bool consecutive = false;
  /// Optional: [rows], float32, finite. attention() adds it to an entry's scaled logit for every query, so log(2)
  /// counts an entry twice. A GPU may clamp it to ±65504. append(), received_attention() and peak_attention() ignore
  /// it.
  at::Tensor bias;
  /// Optional: [heads, 3, dim], bfloat16: each head's key centre, key balance and value centre. The rows then hold
  /// hadamard((key − centre) × balance) and hadamard(value − centre), where the transform is orthonormal, in blocks of
  /// the largest power of two that divides dim. Only attention() takes it, in a sealed part.
  at::Tensor calibration;
  /// Optional: the values' format, if `format` is the keys' alone. Only attention() takes it, in a sealed part.
  std::optional<RowFormat> value_format;
};

/// Writes `keys` and `values` ([tokens, heads, dim], of any floating type, last dimension contiguous) into the rows
/// after each head's segment, with positions from `first_position` on. The caller has made room, and then lengthens
/// the segments.
void append(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position);

}  // namespace kvpress::ops
