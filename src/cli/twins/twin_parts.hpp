#pragma once

#include <kvpress/ops/rows.hpp>

#include "cli/twins/twin_inputs.hpp"
#include "ops/levels.hpp"

// Random parts of a cache, for the comparisons of attention's kernels and twins.
namespace kvpress::ops {

inline CachedHeads on(at::Device device, CachedHeads cache) {
  for (at::Tensor* const plane : {&cache.keys, &cache.values, &cache.positions, &cache.bias, &cache.calibration}) {
    if (plane->defined()) *plane = plane->to(device);
  }
  return cache;
}

struct PartCase {
  RowType type;
  std::vector<int64_t> lengths;
  bool biased = false;
  std::optional<RowType> calibrated_values;  ///< Makes the part a calibrated one, with `type` for its keys.
};

/// Its heads are those of `inputs`.
inline CachedHeads random_part(Inputs& inputs, const PartCase& wanted, int64_t dim) {
  const bool calibrated = wanted.calibrated_values.has_value();
  const RowFormat keys{wanted.type, dim};
  const RowFormat values{wanted.calibrated_values.value_or(wanted.type), dim};
  const auto rows = [&](RowFormat format) { return ops::encode_rows(inputs.plane(dim, at::kFloat), format); };
  CachedHeads part{rows(keys), rows(values), inputs.positions(), inputs.heads, keys};
  if (calibrated) {
    const at::Tensor terms = inputs.normal({std::ssize(inputs.heads), calibration_rows, dim}) / 4;
    terms.select(1, key_balance).exp_();
    part.calibration = terms.to(at::kBFloat16);
    part.value_format = values;
  }
  if (wanted.biased) part.bias = 2 * inputs.plane(1, at::kFloat).flatten();
  return part;
}

/// Gives an open part consecutive positions, such that its `tokens` queries come right after all of `sealed`.
inline void place_after(CachedHeads& open, int64_t tokens, std::span<const CachedHeads> sealed) {
  int64_t first_query = std::ranges::max(open.heads, {}, &Segment::length).length;
  for (const CachedHeads& part : sealed) {
    if (part.positions.numel() > 0) first_query = std::max(first_query, part.positions.max().item<int64_t>() + 1);
  }
  const int64_t end = first_query + tokens;
  for (const Segment& head : open.heads)
    open.positions.narrow(0, head.offset, head.length).copy_(at::arange(end - head.length, end));
  open.consecutive = true;
}

/// Of the vectors along the last dimension, the largest error relative to the expected one's norm. NaN counts.
inline double worst_row_error(const at::Tensor& got, const at::Tensor& expected) {
  const at::Tensor errors = (got.to(at::kCPU, at::kFloat) - expected).norm(2, -1);
  return (errors / expected.norm(2, -1).clamp_min(1e-30)).max().item<double>();
}

/// Kernels may round the scaled queries, the weights and the result to the cache's type.
inline double allowed_row_error(at::ScalarType type) {
  return type == at::kFloat ? 2e-5 : type == at::kHalf ? 0x1p-9 : 0x1p-6;
}

}  // namespace kvpress::ops
