#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <kvpress/ops/detail/rowwise.hpp>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"
#include "ops/gpu_ops.hpp"

namespace kvpress::ops::detail {
namespace {

void check_weight(const at::Tensor& input, const at::Tensor& weight) {
  expect(is_dense(weight, at::kFloat, 1) && weight.size(0) == input.size(-1) && weight.device() == input.device(),
         "rms_norm", "a float32 weight for each channel", weight);
}

void check_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output) {
  expect(input.defined() && input.dim() == 2 && input.is_contiguous(), "rms_norm", "a contiguous [tokens, dim]", input);
  check_weight(input, weight);
  if (output.defined()) check_output("rms_norm", output, input, input.size(1));
}

at::Tensor norm_twin(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  return at::rms_norm(input.to(at::kFloat), {input.size(-1)}, weight, epsilon).to(input.scalar_type());
}

void norm_kernel(const at::Tensor& input, const at::Tensor& output, const at::Tensor& weight, double epsilon) {
  cpu::rms_norm(cpu::vectors(input), cpu::vectors(output), weight.const_data_ptr<float>(), static_cast<float>(epsilon),
                at::get_num_threads());
}

void norm_heads(const at::Tensor& heads, const at::Tensor& weight, double epsilon) {
  if (use_kernel("rms_norm", is_cpu_float(heads))) return norm_kernel(heads, heads, weight, epsilon);
  heads.copy_(norm_twin(heads, weight, epsilon));
}

void rotate(const at::Tensor& heads, const at::Tensor& cos, const at::Tensor& sin) {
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

}  // namespace

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon, const at::Tensor& output) {
  check_norm(input, weight, output);
  const GpuOps* const gpu = gpu_ops_for(input.device());
  if (gpu == nullptr && !use_kernel("rms_norm", is_cpu_float(input)))
    return moved_into(output, norm_twin(input, weight, epsilon));
  at::Tensor result = or_new(output, input, input.size(1));
  if (gpu != nullptr) {
    gpu->rms_norm(input, weight, epsilon, result, /*accumulate=*/false);
  } else {
    norm_kernel(input, result, weight, epsilon);
  }
  return result;
}

void add_rms_norm(const at::Tensor& sum, const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  check_norm(input, weight, sum);
  if (const GpuOps* const gpu = gpu_ops_for(input.device()))
    return gpu->rms_norm(input, weight, epsilon, sum, /*accumulate=*/true);
  sum.add_(rms_norm(input, weight, epsilon));
}

void check_heads_to_prepare(const at::Tensor& queries, const at::Tensor& keys, const HeadTransform& transform) {
  expect(is_heads(queries), "prepare_heads", "queries of [tokens, heads, dim]", queries);
  expect(is_heads(keys) && keys.size(0) == queries.size(0) && keys.size(2) == queries.size(2) &&
             keys.device() == queries.device(),
         "prepare_heads", "keys with the queries' tokens, dim and device", keys);
  if (transform.query_norm.defined()) check_weight(queries, transform.query_norm);
  if (transform.key_norm.defined()) check_weight(keys, transform.key_norm);
  if (!transform.cos.defined()) return;
  for (const at::Tensor* const table : {&transform.cos, &transform.sin}) {
    expect(is_dense(*table, at::kFloat, 2) && table->sizes() == transform.cos.sizes() &&
               table->size(0) == keys.size(0) && 2 * table->size(1) <= keys.size(2) && table->device() == keys.device(),
           "prepare_heads", "float32 angles of [tokens, pairs]", *table);
  }
}

void prepare_heads(const at::Tensor& queries, const at::Tensor& keys, const HeadTransform& transform) {
  check_heads_to_prepare(queries, keys, transform);
  if (const GpuOps* const gpu = gpu_ops_for(queries.device())) return gpu->prepare_heads(queries, keys, transform);
  if (transform.query_norm.defined()) norm_heads(queries, transform.query_norm, transform.epsilon);
  if (transform.key_norm.defined()) norm_heads(keys, transform.key_norm, transform.epsilon);
  if (!transform.cos.defined()) return;
  rotate(queries, transform.cos, transform.sin);
  rotate(keys, transform.cos, transform.sin);
}

}  // namespace kvpress::ops::detail
