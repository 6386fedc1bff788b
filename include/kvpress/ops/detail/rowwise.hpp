#pragma once

#include <ATen/core/Tensor.h>

// The decoder's small ops. All compute in float32. The CPU kernels also take nothing else.
namespace kvpress::ops::detail {

/// input / rms(input) × weight for `input` [tokens, dim] and a float32 `weight` [dim], in the input's type. It goes
/// into `output`, or without one into new memory.
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon, const at::Tensor& output = {});

/// Adds the same to `sum`.
void add_rms_norm(const at::Tensor& sum, const at::Tensor& input, const at::Tensor& weight, double epsilon);

/// What happens to queries and keys between their projection and attention: a norm of each head, and then RoPE.
struct HeadTransform {
  at::Tensor query_norm;  ///< Float32 [dim], or undefined
  at::Tensor key_norm;
  double epsilon = 0;
  /// Float32 [tokens, pairs], or undefined. Channel i turns with channel i + pairs, and those from 2 × pairs on stay.
  at::Tensor cos;
  at::Tensor sin;
};

/// Applies `transform` in place. Both are [tokens, their heads, dim], with the last dimension contiguous.
void prepare_heads(const at::Tensor& queries, const at::Tensor& keys, const HeadTransform& transform);

/// Throws unless prepare_heads() can take these.
void check_heads_to_prepare(const at::Tensor& queries, const at::Tensor& keys, const HeadTransform& transform);

}  // namespace kvpress::ops::detail
