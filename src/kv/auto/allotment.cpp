#include "auto/allotment.hpp"

namespace kvpress::fitting {

std::vector<Allotment> allot(std::span<const HeadStack> stacks, std::span<const at::Tensor> scores, int64_t bytes,
                             Narrowing narrowing) {
  const at::Device device = scores.front().device();
  // Each entry makes two bids: to stay, and to be wide. They are granted by their gain for a byte.
  std::vector<at::Tensor> gains;
  std::vector<at::Tensor> costs;
  std::vector<int64_t> counts;
  for (size_t i = 0; i < stacks.size(); ++i) {
    const at::Tensor own = upload(scores[i], device);
    const auto bid = [&](double share, int64_t cost) {
      gains.push_back(own * (share / static_cast<double>(cost)));
      costs.push_back(own.isfinite() * cost);
      counts.push_back(own.size(0));
    };
    bid(1, stacks[i].entry_bytes(narrowing.type));
    bid(narrowing.loss, stacks[i].entry_bytes(wide_type) - stacks[i].entry_bytes(narrowing.type));
  }
  const at::Tensor order = at::cat(gains).argsort(/*stable=*/true, 0, /*descending=*/true);
  const at::Tensor is_affordable = at::cat(costs).index_select(0, order).cumsum(0) <= bytes;
  const std::vector<at::Tensor> granted =
      at::empty_like(is_affordable).index_copy_(0, order, is_affordable).cpu().split_with_sizes(counts);
  std::vector<Allotment> all;
  for (size_t i = 0; i < stacks.size(); ++i) all.push_back({granted[2 * i], granted[2 * i + 1]});
  return all;
}

}  // namespace kvpress::fitting
