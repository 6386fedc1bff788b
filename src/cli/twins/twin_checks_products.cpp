#include "cli/twins/twin_inputs.hpp"
#include "ops/affine.hpp"
#include "ops/linear_into.hpp"

namespace kvpress::ops {
namespace {

Matrix empty_matrix(WeightType type, int64_t rows, int64_t columns) {
  return {at::empty({Matrix::packed_bytes(type, rows, columns)}, at::kByte), type, rows, columns};
}

/// With any codes and factors, or with the highest codes, whose sums are the nearest to overflowing.
Matrix random_codes(Inputs& inputs, WeightType type, int64_t rows, int64_t columns) {
  const WeightLayout layout = layout_of(type);
  const int64_t spans = Matrix::packed_bytes(type, rows, columns) / layout.span_bytes();
  const at::Tensor memory = (inputs.normal({spans, layout.span_bytes()}) * 1e4).to(at::kInt).to(at::kByte);
  if (inputs.up_to(3) == 0) memory.slice(1, layout.block_offset(0)).fill_(255);
  const at::Tensor terms = inputs.normal({spans, layout.terms() * panel_rows}) * (layout.has_factors() ? 1e-4 : 1e-2);
  memory.slice(1, 0, layout.term_offset(layout.terms())).copy_(terms.to(at::kHalf).view(at::kByte));
  return {memory, type, rows, columns};
}

Matrix random_matrix(Inputs& inputs, WeightType type, int64_t rows, int64_t columns) {
  const WeightLayout layout = layout_of(type);
  const bool can_quantize = type == WeightType::q8_0 || type == WeightType::q4_0;
  if (layout.is_quantized() && (!can_quantize || inputs.up_to(1) == 0))
    return random_codes(inputs, type, rows, columns);
  const at::Tensor exact = inputs.normal({rows, columns}) / std::sqrt(columns);
  Matrix packed = empty_matrix(type, rows, columns);
  packed.fill(0, {.data = exact, .columns = columns});
  const double most_error = type == WeightType::q4_0 ? 0.125 : 0x1p-7;
  if (!((packed.dense(at::kFloat) - exact).norm().item<double>() < most_error * exact.norm().item<double>()))
    fail<Error>("a packed matrix is not the one that was packed");
  return packed;
}

/// Inputs that lose nothing in 8 bits or in bfloat16, so that the twin may take them as they are.
at::Tensor exact_inputs(Inputs& inputs, int64_t tokens, int64_t columns) {
  const int64_t blocks = (columns + block_channels - 1) / block_channels;
  const at::Tensor codes = (inputs.normal({tokens, blocks, block_channels}) * 80).round().clamp(-127, 127);
  codes.select(2, 0).fill_(127);
  codes[0][0].fill_(-127);
  const at::Tensor scales = (inputs.normal({tokens, blocks, 1}).round() - 7).exp2();
  return (codes * scales).flatten(1).narrow(1, 0, columns).contiguous();
}

}  // namespace

void check_linear(const DeviceOps& /*kernels*/, at::Device /*device*/, uint64_t seed) {
  Inputs inputs(seed, {});
  for (const at::ScalarType type : floating_types) {
    for (const int64_t tokens : {1, 7, 16, 17, 50}) {
      const int64_t in = std::array<int64_t, 4>{96, 70, 3, 3000}[inputs.up_to(3)];
      const int64_t out = 1 + inputs.up_to(200);
      const auto weight = [&] { return (inputs.normal({out, in}) / std::sqrt(in)).to(type); };
      const std::array<Projection, 2> pair{{{weight(), inputs.normal({out})}, {weight()}}};
      const at::Tensor input = inputs.normal({tokens, in});
      const auto all_three = [&] {
        const at::Tensor sum = gated_linear_into({}, {}, input, pair[0], pair[1],
                                                 tokens % 2 == 0 ? Activation::silu : Activation::gelu_tanh);
        add_linear(sum, input, pair[0]);
        return at::cat({sum, linear(input, pair)}, 1);
      };
      require_near_twin(all_three, type == at::kBFloat16, "a matrix product");
    }
  }
}

void check_packed_products(const DeviceOps& /*kernels*/, at::Device /*device*/, uint64_t seed) {
  using enum WeightType;
  constexpr std::array types{float32, bfloat16, float16, q8_0, q4_0, q5_0, q4_k, q5_k, q6_k};
  Inputs inputs(seed, {});
  for (const WeightType type : types) {
    // Every size of tile, and more tokens than pass over the weights together
    for (const int64_t tokens : {1, 2, 3, 7, 17, 30 + 100 * static_cast<int>(inputs.up_to(2))}) {
      const WeightType other = types[inputs.up_to(types.size() - 1)];
      const int64_t span = std::max(layout_of(type).span, layout_of(other).span);
      const int64_t in =
          span > block_channels ? span * (1 + inputs.up_to(3)) : std::array{96, 70, 3, 1025}[inputs.up_to(3)];
      const int64_t out = 20 + inputs.up_to(180);
      const std::array<Affine, 2> pair{
          {{random_matrix(inputs, type, out, in), inputs.normal({out})}, {random_matrix(inputs, other, out, in)}}};
      const at::Tensor input = exact_inputs(inputs, tokens, in);
      require_near_twin([&] { return linear_into({}, input, pair); }, false, "a packed product");
      const auto gated_and_added = [&] {
        at::Tensor sum = gated_linear_into({}, {}, input, pair[0], pair[1], Activation::silu);
        add_linear(sum, input, pair[0]);
        return sum;
      };
      require_near_twin(gated_and_added, false, "a gated packed product");
    }
  }
}

}  // namespace kvpress::ops
