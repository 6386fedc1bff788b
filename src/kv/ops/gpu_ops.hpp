#pragma once

#include <functional>
#include <kvpress/ops/detail/rowwise.hpp>
#include <kvpress/ops/linear.hpp>
#include <memory>

#include "ops/batch_edits.hpp"
#include "ops/calibration.hpp"
#include "ops/cascade_ops.hpp"
#include "ops/decode_table.hpp"
#include "ops/row_copies.hpp"
#include "ops/sampling.hpp"

namespace kvpress::ops {

/// The kernels that only a GPU has, for checked arguments. They spare it launches, copies and reads.
struct GpuOps {
  void (*rms_norm)(const at::Tensor& input, const at::Tensor& weight, double epsilon, const at::Tensor& output,
                   bool accumulate);
  /// `both` is [tokens, 2 × out]: the gates, and then what they multiply.
  void (*gate)(const at::Tensor& both, Activation activation, const at::Tensor& output);
  void (*prepare_heads)(const at::Tensor& queries, const at::Tensor& keys, const detail::HeadTransform& transform);
  std::unique_ptr<DecodeTable> (*decode_table)();
  PartList (*list_parts)(std::span<const CachedHeads> sealed);
  /// Float32 [sequences, 2]: each token, and its log-probability, which is NaN unless all of the logits are finite.
  at::Tensor (*sample)(const at::Tensor& logits, std::span<const Draw> draws);

  /// Each of `heads` has at least one row.
  void (*unpack_heads)(std::span<const HeadRows> heads, const UnpackedRows& target);
  void (*merge_attention)(const PartialAttention& partial, const at::Tensor& output);

  /// Float32 [heads, 2, dim], of packed `vectors`: the means, and the root mean squares about the means as bfloat16.
  at::Tensor (*channel_moments)(const at::Tensor& vectors, std::span<const int64_t> lengths);
  void (*encode_heads)(const HeadsToEncode& heads, const at::Tensor& rows, std::span<const Segment> places);
  void (*copy_rows)(std::span<const RowCopy> copies);

  void (*write_newest)(std::span<const ColumnRows> tails, const at::Tensor& values);
  at::Tensor (*rank_of_newest)(std::span<const ScoredSequence> sequences);
  at::Tensor (*evict_judged)(std::span<const JudgedTail> tails, const at::Tensor& scores);
};

/// Null unless they should run on `device`, given active_kernels(). `fit` says whether they can take the arguments.
const GpuOps* gpu_ops_for(at::Device device, bool fit = true);

/// Records work on one GPU as CUDA graphs. Its graphs must not run at the same time.
class GraphRecorder {
 public:
  virtual ~GraphRecorder() = default;
  /// Runs none of the launches that `work` makes, and returns what queues them all, with the same addresses. The work
  /// may neither wait for the device nor copy to or from the host.
  virtual std::function<void()> record(const std::function<void()>& work) = 0;
};

}  // namespace kvpress::ops
