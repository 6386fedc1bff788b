#include <kvpress/ops/key_descent.hpp>

#include <ATen/ATen.h>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops {
namespace {

using cpu::AdamStep;

class Adam {
 public:
  Adam(at::Tensor parameters, at::Tensor rates)
      : parameters_(std::move(parameters)),
        rates_(std::move(rates)),
        mean_(at::zeros_like(parameters_)),
        square_(at::zeros_like(parameters_)) {}

  void step(const at::Tensor& gradient, AdamStep now) {
    mean_.lerp_(gradient, 1 - AdamStep::mean_decay);
    square_.lerp_(gradient.square(), 1 - AdamStep::square_decay).add_(AdamStep::least_square);
    parameters_.addcmul_(square_.rsqrt().mul_(mean_), rates_, -now.length());
  }

 private:
  at::Tensor parameters_;
  at::Tensor rates_;
  at::Tensor mean_;
  at::Tensor square_;
};

/// [heads, entries, queries]: of half the error of the queries in [first, end).
at::Tensor gradient_by_logits(const KeyDescent& descent, const KeyMoves& moves, const at::Tensor& queries,
                              int64_t first, int64_t end) {
  const auto as_row = [&](const at::Tensor& by_query) { return by_query.slice(1, first, end).unsqueeze(1); };
  const at::Tensor emphasis = as_row(descent.emphasis);
  const at::Tensor elsewhere = as_row(descent.elsewhere);
  const at::Tensor weights = at::baddbmm(moves.bias.unsqueeze(2), moves.keys, queries.transpose(1, 2))
                                 .clamp_max_(cpu::most_logit_move)
                                 .exp_()
                                 .mul_(descent.weights.slice(2, first, end));
  const at::Tensor inverse =
      weights.sum(1, true).addcmul_(elsewhere, emphasis).clamp_min_(cpu::least_denominator).reciprocal_();
  // [heads, dim, queries]
  const at::Tensor output = at::bmm(descent.values.transpose(1, 2), weights).mul_(inverse);
  const at::Tensor scale = emphasis.square().mul_(inverse);
  const at::Tensor by_output = (output - descent.output.slice(1, first, end).transpose(1, 2)).mul_(scale);
  const at::Tensor gone = elsewhere * emphasis * inverse;
  const at::Tensor by_gone = (gone - elsewhere) * scale * descent.mass_weight.view({-1, 1, 1});
  const at::Tensor common = (output * by_output).sum(1, true).addcmul_(by_gone, gone);
  return at::baddbmm(common, descent.values, by_output, -1).mul_(weights);
}

void twin(const KeyDescent& descent, const KeyMoves& moves) {
  const int64_t count = descent.queries.size(1);
  const int64_t batch = cpu::descent_batch(count);
  const at::Tensor all_queries = descent.queries.to(at::kFloat);
  Adam keys(moves.keys, descent.key_rates.unsqueeze(1));
  Adam biases(moves.bias, at::full({1}, descent.bias_rate, moves.bias.options()));
  for (int64_t step = 0, first = 0; step < descent.steps; ++step, first = first + batch < count ? first + batch : 0) {
    const at::Tensor queries = all_queries.slice(1, first, first + batch);
    const at::Tensor by_logit = gradient_by_logits(descent, moves, queries, first, first + batch);
    keys.step(at::bmm(by_logit, queries), {step, descent.steps});
    biases.step(by_logit.sum(2), {step, descent.steps});
  }
}

void kernel(const KeyDescent& descent, const KeyMoves& moves, int64_t head) {
  const auto own = [head](const at::Tensor& by_head) { return by_head.data_ptr<float>() + head * by_head[0].numel(); };
  const auto rows = [head](const at::Tensor& by_head, RowType type) {
    return cpu::Rows{bytes(by_head[head]), by_head.size(1), {type, by_head.size(2)}};
  };
  cpu::descend({.weights = own(descent.weights),
                .values = own(descent.values),
                .entries = descent.values.size(1),
                .queries = rows(descent.queries, RowType::bfloat16),
                .output = rows(descent.output, RowType::float32),
                .elsewhere = own(descent.elsewhere),
                .emphasis = own(descent.emphasis),
                .mass_weight = *own(descent.mass_weight),
                .key_rates = own(descent.key_rates),
                .bias_rate = descent.bias_rate,
                .steps = descent.steps,
                .key_moves = own(moves.keys),
                .bias = own(moves.bias)});
}

void check(const KeyDescent& descent) {
  expect(is_dense(descent.weights, at::kFloat, 3) && descent.weights.numel() > 0, "descend", "weights",
         descent.weights);
  expect(is_dense(descent.values, at::kFloat, 3), "descend", "values", descent.values);
  const auto has = [&](const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
    expect(is_dense(tensor, type, std::ssize(shape)) && tensor.sizes() == shape &&
               tensor.device() == descent.weights.device(),
           "descend", "tensors whose shapes agree", tensor);
  };
  const int64_t heads = descent.weights.size(0);
  const int64_t entries = descent.weights.size(1);
  const int64_t queries = descent.weights.size(2);
  const int64_t dim = descent.values.size(2);
  has(descent.values, {heads, entries, dim});
  has(descent.queries, {heads, queries, dim}, at::kBFloat16);
  has(descent.output, {heads, queries, dim});
  has(descent.elsewhere, {heads, queries});
  has(descent.emphasis, {heads, queries});
  has(descent.mass_weight, {heads});
  has(descent.first_bias, {heads, entries});
  has(descent.key_rates, {heads, dim});
}

}  // namespace

KeyMoves descend(const KeyDescent& descent) {
  check(descent);
  KeyMoves moves{at::zeros_like(descent.values), descent.first_bias.clone()};
  if (descent.weights.is_cpu() && use_kernel("descend", true)) {
    for (int64_t head = 0; head < descent.weights.size(0); ++head) kernel(descent, moves, head);
  } else {
    twin(descent, moves);
  }
  return moves;
}

}  // namespace kvpress::ops
