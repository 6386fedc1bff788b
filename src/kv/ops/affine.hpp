#pragma once

#include <kvpress/ops/linear.hpp>

#include "ops/matrix.hpp"

// The products of linear_into.hpp for a model's own matrices, which may be packed. With quantized weights, the CPU's
// kernels round the inputs to 8 bits in blocks of 32; the twins do not.
namespace kvpress::ops {

struct Affine {
  Matrix weight;
  at::Tensor bias;  ///< [out], of the input's type, or undefined
};

at::Tensor linear_into(const at::Tensor& output, const at::Tensor& input, std::span<const Affine> maps);
void add_linear(const at::Tensor& sum, const at::Tensor& input, const Affine& map);
at::Tensor gated_linear_into(const at::Tensor& output, const at::Tensor& both, const at::Tensor& input,
                             const Affine& gate, const Affine& up, Activation activation);

}  // namespace kvpress::ops
