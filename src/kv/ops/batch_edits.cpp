#include "ops/batch_edits.hpp"

#include <ATen/ATen.h>

#include "ops/checks.hpp"
#include "ops/gpu_ops.hpp"

namespace kvpress::ops {
namespace {

void check_by_head(std::string_view op, const at::Tensor& values, size_t sequences, size_t heads) {
  expect(is_dense(values, at::kFloat, 2) && values.size(0) == static_cast<int64_t>(sequences) &&
             values.size(1) == static_cast<int64_t>(heads),
         op, "contiguous float32 [sequences, heads]", values);
}

}  // namespace

void write_newest(std::span<const ColumnRows> tails, const at::Tensor& values) {
  check_by_head("write_newest", values, tails.size(), tails[0].heads.size());
  const GpuOps* const gpu = gpu_ops_for(values.device());
  (gpu != nullptr ? gpu->write_newest : reference::write_newest)(tails, values);
}

at::Tensor rank_of_newest(std::span<const ScoredSequence> sequences) {
  const GpuOps* const gpu = gpu_ops_for(sequences[0][0].column.device());
  return (gpu != nullptr ? gpu->rank_of_newest : reference::rank_of_newest)(sequences);
}

at::Tensor evict_judged(std::span<const JudgedTail> tails, const at::Tensor& scores) {
  check_by_head("evict_judged", scores, tails.size(), tails[0].heads.size());
  const GpuOps* const gpu = gpu_ops_for(scores.device());
  return (gpu != nullptr ? gpu->evict_judged : reference::evict_judged)(tails, scores);
}

namespace reference {

void write_newest(std::span<const ColumnRows> tails, const at::Tensor& values) {
  for (int64_t i = 0; i < std::ssize(tails); ++i) {
    for (int64_t h = 0; h < std::ssize(tails[i].heads); ++h)
      tails[i].column[tails[i].heads[h].end() - 1].copy_(values[i][h]);
  }
}

at::Tensor rank_of_newest(std::span<const ScoredSequence> sequences) {
  std::vector<at::Tensor> ranks;
  for (const ScoredSequence& parts : sequences) {
    std::vector<at::Tensor> pieces;
    std::vector<Segment> joined;
    for (size_t h = 0; h < parts[0].heads.size(); ++h) {
      joined.push_back({joined.empty() ? 0 : joined.back().end(), 0});
      for (const auto& [column, heads] : parts) {
        pieces.push_back(column.narrow(0, heads[h].offset, heads[h].length));
        joined.back().length += heads[h].length;
      }
    }
    ranks.push_back(reference::rank_of_last(at::cat(pieces), joined));
  }
  return at::stack(ranks);
}

at::Tensor evict_judged(std::span<const JudgedTail> tails, const at::Tensor& scores) {
  std::vector<at::Tensor> outcomes;
  for (int64_t i = 0; i < std::ssize(tails); ++i) {
    const MaskedKeys masked = reference::masked_key_indices(scores[i].unsqueeze(1), tails[i].threshold);
    reference::evict_tail(tails[i].planes, tails[i].heads, tails[i].tail, masked);
    outcomes.push_back(at::cat({masked.nan_found, masked.counts}));
  }
  return at::stack(outcomes);
}

}  // namespace reference
}  // namespace kvpress::ops
