#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/segment.hpp>
#include <vector>

// One call of ATen's attention kernels for sequences of unequal length.
namespace kvpress::ops {

/// They are a dimension of the kernels' grids.
constexpr int64_t most_fused_tasks = 65535;
/// Wider rows take memory-efficient attention in place of flash attention.
constexpr int64_t widest_flash_row = 256;

/// What those kernels call a sequence: the next `queries` rows of the queries, and the rows that they attend to.
struct FusedTask {
  int64_t queries;
  Segment keys;
};

struct FusedMask {
  bool causal = false;  ///< A task's last query then belongs to its last key.
  int64_t window = 0;   ///< In keys, with a query's own; 0 for no limit. Only flash attention takes one.
};

struct FusedResult {
  at::Tensor output;    ///< Like the queries, contiguous
  at::Tensor log_sums;  ///< [group, rows], float32, contiguous: the log of each softmax's denominator
  at::Tensor lengths;   ///< [tasks], int32: their keys. Where there are none, the results are arbitrary.
};

/// `queries` is [rows, group, width], and `keys` and `values` are [entries, width], all in aligned words of one 16-bit
/// type. If the group is above 1, some task must have several queries.
FusedResult fused_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                            const std::vector<FusedTask>& tasks, double scale, FusedMask mask);

}  // namespace kvpress::ops
