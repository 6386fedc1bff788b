#include <ATen/ATen.h>

#include "ops/backend.hpp"

namespace kvpress::ops::reference {
namespace {

/// The `k` of `candidates` with the highest scores. Of equal scores, those later in `candidates` win.
at::Tensor best_of(const at::Tensor& candidates, const at::Tensor& scores, int64_t k) {
  const at::Tensor order = scores.index_select(0, candidates).argsort(/*stable=*/true, 0);
  return candidates.index_select(0, order.narrow(0, order.size(0) - k, k));
}

at::Tensor packed(const at::Tensor& plane, Heads heads) {
  std::vector<at::Tensor> parts;
  for (const Segment& head : heads) parts.push_back(plane.narrow(0, head.offset, head.length));
  return at::cat(parts);
}

std::vector<at::Tensor> split_by_head(const at::Tensor& entries, Heads heads) {
  std::vector<int64_t> lengths;
  for (const Segment& head : heads) lengths.push_back(head.length);
  return entries.split_with_sizes(lengths);
}

at::Tensor count_by_head(const at::Tensor& keep, Heads heads) {
  std::vector<at::Tensor> counts;
  for (const at::Tensor& own : split_by_head(keep, heads)) counts.push_back(own.sum());
  return at::stack(counts);
}

}  // namespace

Selected select(const TopK& top) {
  const at::Tensor scores = at::where(top.scores.isnan(), NAN, top.scores + 0);  // One NaN and one zero.
  const at::Tensor keep = at::zeros_like(scores, at::kBool);
  int64_t start = 0;
  for (size_t h = 0; h < top.heads.size(); ++h) {
    const Quota& quota = top.quotas[h];
    const int64_t end = start + top.heads[h].length;
    keep.narrow(0, start, quota.first).fill_(true);
    keep.narrow(0, end - quota.last, quota.last).fill_(true);
    const at::Tensor others = at::arange(start + quota.first, end - quota.last, keep.options().dtype(at::kLong));
    keep.index_fill_(0, best_of(others, scores, quota.best), true);
    start = end;
  }
  if (top.shared > 0) {
    const at::Tensor by_position = packed(top.positions, top.heads).argsort(/*stable=*/true, 0);
    keep.index_fill_(0, best_of(by_position.masked_select(~keep.index_select(0, by_position)), scores, top.shared),
                     true);
  }
  return {keep, count_by_head(keep, top.heads), scores.isnan().any().to(at::kLong).reshape({1})};
}

Compacted compact(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack) {
  Compacted result{
      empty_planes(planes, keep.sum().item<int64_t>() + std::ssize(heads) * slack), count_by_head(keep, heads), {}};
  const std::vector<at::Tensor> marks = split_by_head(keep, heads);
  int64_t start = 0;
  for (size_t h = 0; h < heads.size(); ++h) {
    const at::Tensor rows = marks[h].nonzero().squeeze(1) + heads[h].offset;
    for (size_t p = 0; p < planes.size(); ++p) {
      result.planes[p].narrow(0, start, rows.size(0)).copy_(planes[p].index_select(0, rows));
    }
    start += rows.size(0) + slack;
  }
  return result;
}

Compacted select_and_compact(Planes planes, const TopK& top, int64_t slack) {
  const Selected selected = reference::select(top);
  Compacted result = reference::compact(planes, top.heads, selected.keep, slack);
  result.nan_found = selected.nan_found;
  return result;
}

}  // namespace kvpress::ops::reference
