#include <ATen/ATen.h>

#include <cmath>
#include <cstring>

#include "core/fail.hpp"
#include "ops/backend.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops::cpu {

MaskedKeys masked_key_indices(const at::Tensor& scores, float threshold) {
  MaskedKeys masked{empty(scores.sizes(), at::kInt), empty({scores.size(0)}, at::kLong), empty({1}, at::kLong)};
  const auto score = scores.accessor<const float, 2>();
  const int64_t entries = scores.size(1);
  bool nan_found = false;
  for (int64_t head = 0; head < scores.size(0); ++head) {
    int32_t* const indices = masked.indices.data_ptr<int32_t>() + head * entries;
    int64_t count = 0;
    for (int64_t i = 0; i < entries; ++i) {
      indices[count] = static_cast<int32_t>(i);
      count += score[head][i] < threshold ? 1 : 0;
      nan_found |= std::isnan(score[head][i]);
    }
    std::fill(indices + count, indices + entries, -1);
    masked.counts.data_ptr<int64_t>()[head] = count;
  }
  *masked.nan_found.data_ptr<int64_t>() = nan_found ? 1 : 0;
  return masked;
}

void evict_tail(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked) {
  const int64_t width = masked.indices.size(1);
  const auto gone_from = [&](size_t head) {
    const int64_t count = std::clamp<int64_t>(masked.counts.const_data_ptr<int64_t>()[head], 0, width);
    return std::span(masked.indices.const_data_ptr<int32_t>() + head * width, count);
  };
  for (size_t head = 0; head < heads.size(); ++head) {
    const auto gone = gone_from(head);
    const bool rising = std::ranges::adjacent_find(gone, std::greater_equal()) == gone.end();
    if (!gone.empty() && (!rising || gone.front() < 0 || gone.back() >= tail)) {
      kvpress::detail::fail("evict_tail: the indices of head {} must rise and lie within the tail of {}", head, tail);
    }
  }
  for (const at::Tensor& plane : planes) {
    const int64_t size = row_bytes(plane);
    for (size_t head = 0; head < heads.size(); ++head) {
      std::byte* const start = bytes(plane) + (heads[head].end() - tail) * size;
      const auto gone = gone_from(head);
      for (int64_t i = 0; i < std::ssize(gone); ++i) {
        const int64_t run_end = i + 1 < std::ssize(gone) ? gone[i + 1] : tail;
        std::memmove(start + (gone[i] - i) * size, start + (gone[i] + 1) * size, (run_end - gone[i] - 1) * size);
      }
    }
  }
}

at::Tensor rank_of_last(const at::Tensor& scores, Heads heads) {
  at::Tensor ranks = empty({std::ssize(heads)});
  auto* rank = ranks.data_ptr<float>();
  for (const Segment& head : heads) {
    const std::span own(scores.const_data_ptr<float>() + head.offset, head.length);
    *rank++ = std::isnan(own.back()) ? own.back() : static_cast<float>(count_above(own, own.back()));
  }
  return ranks;
}

}  // namespace kvpress::ops::cpu
