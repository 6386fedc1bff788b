#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/segment.hpp>
#include <span>

namespace kvpress::ops {

/// Rows to copy between two contiguous planes of one type and width, on one device.
struct RowCopy {
  const at::Tensor* from;
  Segment rows;
  const at::Tensor* to;
  int64_t first_target_row;
};

/// No copy may write where another reads or writes. On a GPU they are one launch, whatever their planes' types.
void copy_rows(std::span<const RowCopy> copies);

}  // namespace kvpress::ops
