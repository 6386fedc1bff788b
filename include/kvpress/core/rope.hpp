#pragma once

#include <ATen/core/Tensor.h>

namespace kvpress {

/// Rotary position embedding in transformers' layout: channel i turns with channel i + pairs, and channels from
/// 2 × pairs on stay as they are.
class Rope {
 public:
  struct Angles {
    at::Tensor cos;  ///< [..., pairs], float32, times the attention factor
    at::Tensor sin;
  };

  /// `frequencies` is [pairs], in radians per position. YaRN scales rotated vectors by `attention_factor`.
  explicit Rope(const at::Tensor& frequencies, double attention_factor = 1);

  /// The unscaled embedding of `dim` channels with base `theta`.
  static Rope standard(int64_t dim, double theta);

  const at::Tensor& frequencies() const { return frequencies_; }
  double attention_factor() const { return attention_factor_; }

  /// For integer `positions` of any shape, on their device. They are multiplied in float32, as in training, unless
  /// they are given as float64.
  Angles angles(const at::Tensor& positions) const;

  /// `vectors` ([..., dim]) as the model rotates them at `positions` (broadcast to [...]), in float32.
  at::Tensor rotate(const at::Tensor& vectors, const at::Tensor& positions) const;

  /// Moves vectors that are already rotated by `offsets` positions (broadcast to [...]), in float32.
  at::Tensor shift(const at::Tensor& vectors, const at::Tensor& offsets) const;

  /// For each channel of `vectors` ([..., dim]), the length of its pair, which no rotation changes, or its own size if
  /// it has none.
  at::Tensor pair_lengths(const at::Tensor& vectors) const;

 private:
  at::Tensor frequencies_;
  double attention_factor_;
};

}  // namespace kvpress
