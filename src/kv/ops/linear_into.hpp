#pragma once

#include <kvpress/ops/linear.hpp>

// The products of linear.hpp with their memory given: contiguous, and of the input's type. Any of it may be undefined,
// which stands for new memory. They return their result.
namespace kvpress::ops {

at::Tensor linear_into(const at::Tensor& output, const at::Tensor& input, std::span<const Projection> projections);

/// `both` is scratch of [tokens, 2 × out].
at::Tensor gated_linear_into(const at::Tensor& output, const at::Tensor& both, const at::Tensor& input,
                             const Projection& gate, const Projection& up, Activation activation);

}  // namespace kvpress::ops
