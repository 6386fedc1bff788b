#include <ATen/ATen.h>

#include <kvpress/core/rope.hpp>
#include <kvpress/core/upload.hpp>
#include <numbers>

#include "core/fail.hpp"

namespace kvpress {
namespace {

at::Tensor turn(const at::Tensor& vectors, const at::Tensor& cos, const at::Tensor& sin) {
  const int64_t pairs = cos.size(-1);
  if (vectors.size(-1) < 2 * pairs) {
    detail::fail("RoPE turns {} channels, but the vectors have {}", 2 * pairs, vectors.size(-1));
  }
  const at::Tensor wide = vectors.to(at::kFloat);
  const at::Tensor first = wide.slice(-1, 0, pairs);
  const at::Tensor second = wide.slice(-1, pairs, 2 * pairs);
  return at::cat({first * cos - second * sin, second * cos + first * sin, wide.slice(-1, 2 * pairs)}, -1);
}

}  // namespace

Rope::Rope(const at::Tensor& frequencies, double attention_factor)
    : frequencies_(frequencies.to(at::kFloat)), attention_factor_(attention_factor) {
  if (frequencies.dim() != 1) detail::fail("RoPE frequencies must have 1 dimension, but have {}", frequencies.dim());
}

Rope Rope::standard(int64_t dim, double theta) {
  // In float32, as models were trained: at long range the last bit of a frequency shows.
  return Rope(at::pow(theta, at::arange(0, dim, 2, at::kFloat) / dim).reciprocal());
}

Rope::Angles Rope::angles(const at::Tensor& positions) const {
  const bool is_precise = positions.scalar_type() == at::kDouble;
  at::Tensor radians =
      (is_precise ? positions : positions.to(at::kFloat)).unsqueeze(-1) * upload(frequencies_, positions.device());
  if (is_precise) radians = radians.remainder(2 * std::numbers::pi).to(at::kFloat);
  if (attention_factor_ == 1) return {radians.cos(), radians.sin()};
  return {radians.cos() * attention_factor_, radians.sin() * attention_factor_};
}

at::Tensor Rope::rotate(const at::Tensor& vectors, const at::Tensor& positions) const {
  const auto [cos, sin] = angles(positions);
  return turn(vectors, cos, sin);
}

at::Tensor Rope::shift(const at::Tensor& vectors, const at::Tensor& offsets) const {
  return Rope(frequencies_).rotate(vectors, offsets);
}

at::Tensor Rope::pair_lengths(const at::Tensor& vectors) const {
  const int64_t pairs = frequencies_.size(0);
  const at::Tensor lengths = at::hypot(vectors.slice(-1, 0, pairs), vectors.slice(-1, pairs, 2 * pairs));
  return at::cat({lengths, lengths, vectors.slice(-1, 2 * pairs).abs()}, -1);
}

}  // namespace kvpress
