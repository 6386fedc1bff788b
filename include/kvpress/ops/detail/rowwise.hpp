#pragma once

#include <ATen/core/Tensor.h>

// The decoder's small ops. The CPU kernels take float32; the twins compute in float32 whatever they are given.
namespace kvpress::ops::detail {

/// input / rms(input) × weight for `input` [tokens, dim] and a float32 `weight` [dim], in the input's type.
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon);

/// The same in place for each head of `heads` ([tokens, heads, dim], last dimension contiguous).
void rms_norm_heads(const at::Tensor& heads, const at::Tensor& weight, double epsilon);

/// Applies RoPE in place to `heads` ([tokens, heads, dim], last dimension contiguous). `cos` and `sin` are float32
/// [tokens, pairs]; channel i turns with channel i + pairs, and channels from 2 × pairs on stay as they are.
void rotate(const at::Tensor& heads, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace kvpress::ops::detail
