#include "ops/cascade_ops.hpp"

#include <ATen/ATen.h>

#include "ops/calibration.hpp"
#include "ops/tensor_cores.hpp"

namespace kvpress::ops::reference {

void unpack_heads(std::span<const HeadRows> heads, const UnpackedRows& target) {
  constexpr double largest_float16 = 65504;
  constexpr int64_t bias_channels = 3;
  target.keys.zero_();
  target.values.zero_();
  for (int64_t first = 0; const auto& [part, head, rows] : heads) {
    const int64_t dim = part->format.dim;
    const auto own = [&, rows = rows](const at::Tensor& plane) { return plane.narrow(0, rows.offset, rows.length); };
    const at::Tensor keys = target.keys.narrow(0, first, rows.length);
    keys.slice(1, 0, dim).copy_(own(plain_keys(*part)));
    target.values.narrow(0, first, rows.length).slice(1, 0, dim).copy_(own(plain_values(*part)));
    first += rows.length;
    if (!part->bias.defined() || keys.size(1) == in_whole_words(dim)) continue;
    const at::Tensor rest = own(part->bias).clamp(-largest_float16, largest_float16) * target.bias_factor;
    for (int64_t c = 0; c < bias_channels; ++c) rest.sub_(keys.select(1, in_whole_words(dim) + c).copy_(rest));
  }
}

void merge_attention(const PartialAttention& partial, const at::Tensor& output) {
  const auto channels = [&](const at::Tensor& padded) { return padded.slice(-1, 0, output.size(2)).to(at::kFloat); };
  at::Tensor outputs = channels(partial.own).unsqueeze(0);
  at::Tensor log_sums = partial.own_log_sums.permute({1, 2, 0}).unsqueeze(0);
  if (partial.shared.defined()) {
    const at::Tensor is_empty = (partial.shared_lengths == 0).unsqueeze(2).unsqueeze(3);
    outputs = at::cat({outputs, channels(partial.shared).masked_fill(is_empty.unsqueeze(4), 0)});
    log_sums = at::cat({log_sums, partial.shared_log_sums.masked_fill(is_empty, -INFINITY)});
  }
  output.copy_((outputs * log_sums.softmax(0).unsqueeze(4)).sum(0).transpose(0, 1).flatten(1, 2));
}

}  // namespace kvpress::ops::reference
