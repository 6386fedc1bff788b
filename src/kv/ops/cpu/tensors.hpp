#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/linear.hpp>

#include "ops/backend.hpp"
#include "ops/cpu/kernels/kernels.hpp"

namespace kvpress::ops::cpu {

/// at::empty without the dispatcher, which would cost more than a decode step's small kernels.
at::Tensor empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat);

inline Gate gate_for(Activation activation) { return activation == Activation::silu ? Gate::silu : Gate::gelu_tanh; }

/// Of [tokens, heads, dim], or of [tokens, dim] as one head.
inline Vectors vectors(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), tensor.size(0),   tensor.dim() == 3 ? tensor.size(1) : 1,
          tensor.size(-1),          tensor.stride(0), tensor.stride(1)};
}

}  // namespace kvpress::ops::cpu
