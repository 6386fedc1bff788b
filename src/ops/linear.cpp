#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <array>
#include <kvpress/ops/rows.hpp>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops {
namespace {

/// Returns the projections' total number of outputs.
int64_t check(std::string_view op, const at::Tensor& input, std::span<const Projection> projections) {
  expect(input.defined() && input.dim() == 2 && input.size(1) > 0 && input.is_contiguous(), op,
         "a contiguous input of [tokens, in]", input);
  if (projections.empty()) kvpress::detail::fail("{}: there must be at least one projection", op);
  int64_t outputs = 0;
  for (const auto& [weight, bias] : projections) {
    expect(weight.defined() && weight.dim() == 2 && weight.is_contiguous() && weight.size(1) == input.size(1) &&
               weight.device() == input.device(),
           op, "a contiguous weight of [out, the input's in] on its device", weight);
    expect(!bias.defined() || (is_dense(bias, input.scalar_type(), 1) && bias.size(0) == weight.size(0) &&
                               bias.device() == input.device()),
           op, "a bias of [out] with the input's type and device", bias);
    expect(weight.dtype() == projections[0].weight.dtype(), op, "weights of one type", weight);
    outputs += weight.size(0);
  }
  return outputs;
}

at::Tensor twin(const at::Tensor& input, const Projection& projection) {
  return at::linear(input, projection.weight.to(input.scalar_type()), projection.bias);
}

void kernel(const at::Tensor& input, std::span<const Projection> projections, const at::Tensor& output, bool accumulate,
            cpu::Gate gate) {
  c10::SmallVector<cpu::Product, 3> products;
  for (const auto& [weight, bias] : projections) {
    products.push_back({{bytes(weight), weight.size(0), {row_type(weight.scalar_type()), weight.size(1)}},
                        bias.defined() ? bias.const_data_ptr<float>() : nullptr});
  }
  cpu::linear({input.const_data_ptr<float>(), input.size(0), products, output.data_ptr<float>(), accumulate, gate,
               at::get_num_threads()});
}

}  // namespace

at::Tensor linear(const at::Tensor& input, std::span<const Projection> projections) {
  const int64_t outputs = check("linear", input, projections);
  if (use_kernel("linear", is_cpu_float(input))) {
    at::Tensor output = cpu::empty({input.size(0), outputs});
    kernel(input, projections, output, false, cpu::Gate::none);
    return output;
  }
  std::vector<at::Tensor> parts;
  for (const Projection& projection : projections) parts.push_back(twin(input, projection));
  return parts.size() == 1 ? parts[0] : at::cat(parts, 1);
}

void add_linear(const at::Tensor& sum, const at::Tensor& input, const Projection& projection) {
  const int64_t outputs = check("add_linear", input, {&projection, 1});
  expect(is_dense(sum, input.scalar_type(), 2) && sum.size(0) == input.size(0) && sum.size(1) == outputs &&
             sum.device() == input.device(),
         "add_linear", "a contiguous sum of [tokens, out]", sum);
  if (use_kernel("add_linear", is_cpu_float(input))) return kernel(input, {&projection, 1}, sum, true, cpu::Gate::none);
  sum.add_(twin(input, projection));
}

at::Tensor gated_linear(const at::Tensor& input, const Projection& gate, const Projection& up, Activation activation) {
  const std::array pair{gate, up};
  check("gated_linear", input, pair);
  expect(up.weight.size(0) == gate.weight.size(0), "gated_linear", "two weights of one shape", up.weight);
  if (use_kernel("gated_linear", is_cpu_float(input))) {
    at::Tensor output = cpu::empty({input.size(0), up.weight.size(0)});
    kernel(input, pair, output, false, activation == Activation::silu ? cpu::Gate::silu : cpu::Gate::gelu_tanh);
    return output;
  }
  const at::Tensor gates = twin(input, gate);
  return (activation == Activation::silu ? at::silu(gates) : at::gelu(gates, "tanh")).mul_(twin(input, up));
}

}  // namespace kvpress::ops
