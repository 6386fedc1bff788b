#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/row_format.hpp>

namespace kvpress::ops {

/// Throws for any type but float32, bfloat16 and float16.
RowType row_type(at::ScalarType type);

/// Uninitialised storage: [rows, dim] of a floating type, or [rows, format.bytes()] of uint8.
at::Tensor empty_rows(int64_t rows, RowFormat format, at::Device device);

/// Floating [..., dim] as stored rows.
at::Tensor encode_rows(const at::Tensor& vectors, RowFormat format);

/// Stored rows as float32 [..., dim]. May be `rows` itself.
at::Tensor decode_rows(const at::Tensor& rows, RowFormat format);

}  // namespace kvpress::ops
