#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <array>
#include <kvpress/ops/rows.hpp>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"
#include "ops/gpu_ops.hpp"
#include "ops/linear_into.hpp"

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

/// Whether `next` starts in the same memory where `earlier` ends.
bool follows(const at::Tensor& earlier, const at::Tensor& next) {
  return next.is_alias_of(earlier) && next.storage_offset() == earlier.storage_offset() + earlier.numel();
}

/// The projections as one, if they are the rows of one matrix in their order.
std::optional<Projection> joined(std::span<const Projection> projections, int64_t outputs) {
  const auto are_apart = [](const Projection& earlier, const Projection& next) {
    if (!follows(earlier.weight, next.weight) || earlier.bias.defined() != next.bias.defined()) return true;
    return next.bias.defined() && !follows(earlier.bias, next.bias);
  };
  if (std::ranges::adjacent_find(projections, are_apart) != projections.end()) return std::nullopt;
  const auto& [weight, bias] = projections[0];
  return Projection{weight.as_strided({outputs, weight.size(1)}, {weight.size(1), 1}),
                    bias.defined() ? bias.as_strided({outputs}, {1}) : bias};
}

/// Whether cuBLAS can write straight into the result.
bool is_gpu_product(const at::Tensor& input, const Projection& projection) {
  return gpu_ops_for(input.device(), projection.weight.dtype() == input.dtype()) != nullptr;
}

at::Tensor gpu_product(at::Tensor output, const at::Tensor& input, const Projection& projection) {
  if (projection.bias.defined()) return at::addmm_out(output, projection.bias, input, projection.weight.t());
  return at::mm_out(output, input, projection.weight.t());
}

}  // namespace

at::Tensor or_new(const at::Tensor& output, const at::Tensor& input, int64_t width) {
  if (output.defined()) return output;
  return is_cpu_float(input) ? cpu::empty({input.size(0), width}) : at::empty({input.size(0), width}, input.options());
}

at::Tensor linear_into(const at::Tensor& output, const at::Tensor& input, std::span<const Projection> projections) {
  const int64_t outputs = check("linear", input, projections);
  if (output.defined()) check_output("linear", output, input, outputs);
  if (is_gpu_product(input, projections[0])) {
    if (const auto whole = joined(projections, outputs))
      return gpu_product(or_new(output, input, outputs), input, *whole);
  } else if (use_kernel("linear", is_cpu_float(input))) {
    at::Tensor result = or_new(output, input, outputs);
    kernel(input, projections, result, false, cpu::Gate::none);
    return result;
  }
  std::vector<at::Tensor> parts;
  for (const Projection& projection : projections) parts.push_back(twin(input, projection));
  return moved_into(output, parts.size() == 1 ? parts[0] : at::cat(parts, 1));
}

at::Tensor linear(const at::Tensor& input, std::span<const Projection> projections) {
  return linear_into({}, input, projections);
}

void add_linear(const at::Tensor& sum, const at::Tensor& input, const Projection& projection) {
  const int64_t outputs = check("add_linear", input, {&projection, 1});
  expect(is_dense(sum, input.scalar_type(), 2) && sum.size(0) == input.size(0) && sum.size(1) == outputs &&
             sum.device() == input.device(),
         "add_linear", "a contiguous sum of [tokens, out]", sum);
  if (is_gpu_product(input, projection)) {
    sum.addmm_(input, projection.weight.t());
    if (projection.bias.defined()) sum.add_(projection.bias);
  } else if (use_kernel("add_linear", is_cpu_float(input))) {
    kernel(input, {&projection, 1}, sum, true, cpu::Gate::none);
  } else {
    sum.add_(twin(input, projection));
  }
}

at::Tensor gated_linear_into(const at::Tensor& output, const at::Tensor& both, const at::Tensor& input,
                             const Projection& gate, const Projection& up, Activation activation) {
  const std::array pair{gate, up};
  check("gated_linear", input, pair);
  const int64_t outputs = up.weight.size(0);
  expect(outputs == gate.weight.size(0), "gated_linear", "two weights of one shape", up.weight);
  if (output.defined()) check_output("gated_linear", output, input, outputs);
  const GpuOps* const gpu = gpu_ops_for(input.device(), input.scalar_type() != at::kDouble);
  if (gpu == nullptr && !use_kernel("gated_linear", is_cpu_float(input))) {
    const at::Tensor gates = twin(input, gate);
    const at::Tensor activated = activation == Activation::silu ? at::silu(gates) : at::gelu(gates, "tanh");
    return moved_into(output, activated.mul_(twin(input, up)));
  }
  at::Tensor result = or_new(output, input, outputs);
  if (gpu != nullptr) {
    gpu->gate(linear_into(both, input, pair), activation, result);
  } else {
    kernel(input, pair, result, false, cpu::gate_for(activation));
  }
  return result;
}

}  // namespace kvpress::ops
