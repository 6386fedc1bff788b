#include "ops/affine.hpp"

#include <ATen/Parallel.h>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"
#include "ops/linear_into.hpp"

namespace kvpress::ops {
namespace {

bool takes_packed_kernel(const Affine& map) { return map.weight.is_packed() && use_kernel("linear", true); }

Projection as_projection(const Affine& map) {
  return {map.weight.is_packed() ? map.weight.dense(at::kFloat) : map.weight.plain(), map.bias};
}

class PackedProducts {
 public:
  explicit PackedProducts(const at::Tensor& input) : input_(input) {
    expect(is_dense(input, at::kFloat, 2) && input.is_cpu(), "linear", "a contiguous float32 [tokens, in]", input);
  }

  void add(const Affine& map) {
    expect(map.weight.panels().columns == input_.size(1), "linear", "an input as wide as each packed matrix", input_);
    products_.push_back({map.weight.panels(), map.bias.defined() ? map.bias.const_data_ptr<float>() : nullptr});
  }

  at::Tensor run(const at::Tensor& output, int64_t outputs, bool accumulate, cpu::Gate gate) const {
    at::Tensor result = or_new(output, input_, outputs);
    check_output("linear", result, input_, outputs);
    cpu::packed_linear({input_.const_data_ptr<float>(), input_.size(0), products_, result.data_ptr<float>(), accumulate,
                        gate, at::get_num_threads()});
    return result;
  }

 private:
  const at::Tensor& input_;
  c10::SmallVector<cpu::PackedProduct, 3> products_;
};

}  // namespace

at::Tensor linear_into(const at::Tensor& output, const at::Tensor& input, std::span<const Affine> maps) {
  if (!takes_packed_kernel(maps.front())) {
    c10::SmallVector<Projection, 3> projections;
    for (const Affine& map : maps) projections.push_back(as_projection(map));
    return linear_into(output, input, projections);
  }
  PackedProducts products(input);
  int64_t outputs = 0;
  for (const Affine& map : maps) {
    products.add(map);
    outputs += map.weight.rows();
  }
  return products.run(output, outputs, /*accumulate=*/false, cpu::Gate::none);
}

void add_linear(const at::Tensor& sum, const at::Tensor& input, const Affine& map) {
  if (!takes_packed_kernel(map)) return add_linear(sum, input, as_projection(map));
  PackedProducts products(input);
  products.add(map);
  products.run(sum, map.weight.rows(), /*accumulate=*/true, cpu::Gate::none);
}

at::Tensor gated_linear_into(const at::Tensor& output, const at::Tensor& both, const at::Tensor& input,
                             const Affine& gate, const Affine& up, Activation activation) {
  if (!takes_packed_kernel(gate))
    return gated_linear_into(output, both, input, as_projection(gate), as_projection(up), activation);
  if (gate.weight.rows() != up.weight.rows()) kvpress::detail::fail("gated_linear: the weights differ in shape");
  PackedProducts products(input);
  products.add(gate);
  products.add(up);
  return products.run(output, up.weight.rows(), /*accumulate=*/false, cpu::gate_for(activation));
}

}  // namespace kvpress::ops
