#include <ATen/ATen.h>

#include "ops/backend.hpp"

namespace kvpress::ops::reference {

MaskedKeys masked_key_indices(const at::Tensor& scores, float threshold) {
  const auto [kept, order] = (~(scores < threshold)).to(at::kByte).sort(/*stable=*/std::optional(true), 1);
  return {at::where(kept == 0, order, -1).to(at::kInt).contiguous(), (kept == 0).sum(1),
          scores.isnan().any().to(at::kLong).reshape({1})};
}

void evict_tail(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked) {
  // Column 0 takes the −1s.
  const at::Tensor gone = at::zeros({std::ssize(heads), tail + 1}, masked.indices.options())
                              .scatter_(1, masked.indices.to(at::kLong) + 1, 1)
                              .slice(1, 1);
  const at::Tensor survivors_first = gone.argsort(/*stable=*/true, 1);
  for (const at::Tensor& plane : planes) {
    for (int64_t h = 0; h < std::ssize(heads); ++h) {
      const at::Tensor rows = plane.narrow(0, heads[h].end() - tail, tail);
      rows.copy_(rows.index_select(0, survivors_first[h]));
    }
  }
}

at::Tensor rank_of_last(const at::Tensor& scores, Heads heads) {
  std::vector<at::Tensor> ranks;
  for (const Segment& head : heads) {
    const at::Tensor own = scores.narrow(0, head.offset, head.length);
    ranks.push_back(at::where(own[-1].isnan(), NAN, (own > own[-1]).sum().to(at::kFloat)));
  }
  return at::stack(ranks);
}

}  // namespace kvpress::ops::reference
