#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/row_format.hpp>

// The int8 and int4 rows of older saved caches, with a scale for each group of channels. They are only ever read.
// docs/contributing/formats.md gives their layout.
namespace kvpress::detail {

int64_t grouped_row_bytes(RowFormat format);

/// uint8 [rows, grouped_row_bytes()] as float32 [rows, dim].
at::Tensor unpack_grouped_rows(const at::Tensor& rows, RowFormat format);

}  // namespace kvpress::detail
