#pragma once

#include <deque>

#include "cli/twins/twin_inputs.hpp"
#include "ops/levels.hpp"

// Random parts of a cache, for the comparisons of attention's kernels and twins.
namespace kvpress::ops {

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

/// Random parts, and the inputs whose heads they refer to.
struct RandomParts {
  CachedHeads& add(const PartCase& wanted, int64_t dim, uint64_t seed) {
    return all.emplace_back(random_part(inputs.emplace_back(seed, wanted.lengths), wanted, dim));
  }

  std::deque<Inputs> inputs;
  std::vector<CachedHeads> all;
};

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

/// Kernels may round the scaled queries, the weights and the result to the cache's type.
inline double allowed_row_error(at::ScalarType type) {
  return type == at::kFloat ? 2e-5 : type == at::kHalf ? 0x1p-9 : 0x1p-6;
}

/// Each vector along the last dimension may be off by `allowed` times the expected one's norm. NaN counts.
inline void require_near_rows(const at::Tensor& got, const at::Tensor& expected, double allowed,
                              std::string_view what) {
  const at::Tensor wanted = expected.to(at::kFloat);
  const at::Tensor errors = (got.to(at::kCPU, at::kFloat) - wanted).norm(2, -1);
  const auto worst = (errors / wanted.norm(2, -1).clamp_min(1e-30)).max().item<double>();
  if (!(worst < allowed)) fail<Error>("{} off by a relative {} at dim {}", what, worst, got.size(-1));
}

}  // namespace kvpress::ops
