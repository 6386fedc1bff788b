#include "ops/row_copies.hpp"

#include <ATen/ATen.h>

#include "ops/gpu_ops.hpp"

namespace kvpress::ops {

void copy_rows(std::span<const RowCopy> copies) {
  if (copies.empty()) return;
  if (const GpuOps* const gpu = gpu_ops_for(copies[0].from->device())) return gpu->copy_rows(copies);
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
  for (const auto& [from, rows, to, first_target_row] : copies) {
    targets.push_back(to->narrow(0, first_target_row, rows.length));
    sources.push_back(from->narrow(0, rows.offset, rows.length));
  }
  at::_foreach_copy_(targets, sources);
}

}  // namespace kvpress::ops
