#pragma once

#include <ATen/core/Tensor.h>

#include <span>

// Matrix products with weights as checkpoints store them. Inputs are contiguous [tokens, in], and results have their
// type. The CPU kernels take float32 inputs with float32, bfloat16 or float16 weights, read the weights in place and
// add in float32. With bfloat16 weights they may round the inputs to bfloat16, as a bfloat16 model does anyway.
namespace kvpress::ops {

struct Projection {
  at::Tensor weight;  ///< [out, in], contiguous
  at::Tensor bias;    ///< [out], of the input's type, or undefined
};

enum class Activation { silu, gelu_tanh };

/// The outputs of all `projections` side by side: [tokens, sum of their outs].
at::Tensor linear(const at::Tensor& input, std::span<const Projection> projections);

/// Adds the projection of `input` to `sum` ([tokens, out], contiguous).
void add_linear(const at::Tensor& sum, const at::Tensor& input, const Projection& projection);

}  // namespace kvpress::ops
