#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <kvpress/ops/detail/rowwise.hpp>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops::detail {
namespace {

void check_weight(const at::Tensor& input, const at::Tensor& weight) {
  expect(is_dense(weight, at::kFloat, 1) && weight.size(0) == input.size(-1) && weight.device() == input.device(),
         "rms_norm", "a float32 weight for each channel", weight);
}

at::Tensor norm_twin(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  return at::rms_norm(input.to(at::kFloat), {input.size(-1)}, weight, epsilon).to(input.scalar_type());
}

void norm_kernel(const at::Tensor& input, const at::Tensor& output, const at::Tensor& weight, double epsilon) {
  cpu::rms_norm(cpu::vectors(input), cpu::vectors(output), weight.const_data_ptr<float>(), static_cast<float>(epsilon),
                at::get_num_threads());
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  expect(input.defined() && input.dim() == 2 && input.is_contiguous(), "rms_norm", "a contiguous [tokens, dim]", input);
  check_weight(input, weight);
  if (!use_kernel("rms_norm", is_cpu_float(input))) return norm_twin(input, weight, epsilon);
  at::Tensor output = cpu::empty(input.sizes());
  norm_kernel(input, output, weight, epsilon);
  return output;
}

void rms_norm_heads(const at::Tensor& heads, const at::Tensor& weight, double epsilon) {
  expect(is_heads(heads), "rms_norm", "[tokens, heads, dim]", heads);
  check_weight(heads, weight);
  if (use_kernel("rms_norm", is_cpu_float(heads))) return norm_kernel(heads, heads, weight, epsilon);
  heads.copy_(norm_twin(heads, weight, epsilon));
}

void rotate(const at::Tensor& heads, const at::Tensor& cos, const at::Tensor& sin) {
  expect(is_heads(heads), "rotate", "[tokens, heads, dim]", heads);
  for (const at::Tensor* const table : {&cos, &sin}) {
    expect(is_dense(*table, at::kFloat, 2) && table->sizes() == cos.sizes() && cos.size(0) == heads.size(0) &&
               2 * cos.size(1) <= heads.size(2) && table->device() == heads.device(),
           "rotate", "float32 angles of [tokens, pairs]", *table);
  }
  const int64_t pairs = cos.size(1);
  if (use_kernel("rotate", is_cpu_float(heads))) {
    return cpu::rotate(cpu::vectors(heads), cos.const_data_ptr<float>(), sin.const_data_ptr<float>(), pairs,
                       at::get_num_threads());
  }
  const at::Tensor first = heads.narrow(2, 0, pairs);
  const at::Tensor second = heads.narrow(2, pairs, pairs);
  const at::Tensor turned_first = at::addcmul(first * cos.unsqueeze(1), second, sin.unsqueeze(1), -1);
  second.copy_(at::addcmul(second * cos.unsqueeze(1), first, sin.unsqueeze(1)));
  first.copy_(turned_first);
}

}  // namespace kvpress::ops::detail
