#include <kvpress/ops/key_descent.hpp>

#include <hwy/targets.h>

#include <kvpress/ops/calibration.hpp>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::ops;
using kvpress::test::relative_error;

namespace {

/// Half of the attention goes elsewhere, and the keys are a little off those that gave the output.
KeyDescent descent_of(int64_t entries, int64_t queries, int64_t dim, int64_t steps) {
  constexpr int64_t heads = 2;
  const at::Tensor asked = (at::randn({heads, queries, dim}) / std::sqrt(dim)).to(at::kBFloat16);
  const at::Tensor keys = at::randn({heads, entries, dim});
  const auto weights_of = [&](const at::Tensor& own) {
    return at::bmm(own, asked.to(at::kFloat).transpose(1, 2)).exp();
  };
  const at::Tensor total = 2 * weights_of(keys).sum(1, true);
  const at::Tensor values = at::randn({heads, entries, dim});
  const at::Tensor emphasis = at::rand({heads, queries}) + 0.5;
  return {.weights = weights_of(keys + 0.5 * at::randn_like(keys)) / total * emphasis.unsqueeze(1),
          .values = values,
          .queries = asked,
          .output = at::bmm((weights_of(keys) / total).transpose(1, 2), values),
          .elsewhere = at::full({heads, queries}, 0.5F),
          .emphasis = emphasis,
          .mass_weight = at::rand({heads}) * dim,
          .first_bias = 0.1 * at::randn({heads, entries}),
          .key_rates = 0.02 + 0.02 * at::rand({heads, dim}),
          .bias_rate = 0.03F,
          .steps = steps};
}

/// As the op's header words it, over the first `count` queries.
at::Tensor error_after(const KeyDescent& descent, const KeyMoves& moves, int64_t count) {
  const at::Tensor logits =
      at::bmm(descent.queries.to(at::kFloat), moves.keys.transpose(1, 2)) + moves.bias.unsqueeze(1);
  const at::Tensor weights = logits.exp() * descent.weights.transpose(1, 2) / descent.emphasis.unsqueeze(2);
  const at::Tensor shares = at::cat({descent.elsewhere.unsqueeze(2), weights}, 2);
  const at::Tensor softmax = shares / shares.sum(2, true);
  const at::Tensor by_query = (at::bmm(softmax.slice(2, 1), descent.values) - descent.output).square().sum(2) +
                              descent.mass_weight.unsqueeze(1) * (softmax.select(2, 0) - descent.elsewhere).square();
  return (by_query * descent.emphasis.square()).slice(1, 0, count).sum();
}

void on_every_instruction_set(const std::function<void()>& check) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    CAPTURE(cpu_target());
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace

TEST_CASE("the first step of a key descent goes against autograd's gradient") {
  const KernelScope scope(GENERATE(Kernels::tuned, Kernels::reference));
  const auto [entries, queries, dim] =
      GENERATE(table<int64_t, int64_t, int64_t>({{1, 5, 2}, {13, 100, 21}, {70, 300, 80}}));
  CAPTURE(active_kernels(), entries, queries, dim);
  at::manual_seed(entries);
  const KeyDescent descent = descent_of(entries, queries, dim, 1);
  const KeyMoves start{at::zeros_like(descent.values).requires_grad_(), descent.first_bias.clone().requires_grad_()};
  error_after(descent, start, 64).backward();
  // Adam's first step has the length of the rate. Rounding may turn a gradient that is next to nothing.
  const auto check_step = [](const at::Tensor& step, const at::Tensor& gradient) {
    const at::Tensor is_clear = gradient.abs() > 0.03 * gradient.abs().max();
    CHECK(test::max_difference(step * is_clear, -gradient.sign() * is_clear) < 1e-3);
  };
  on_every_instruction_set([&] {
    const KeyMoves moves = descend(descent);
    check_step(moves.keys / descent.key_rates.unsqueeze(1), start.keys.grad());
    check_step((moves.bias - descent.first_bias) / descent.bias_rate, start.bias.grad());
  });
}

TEST_CASE("a key descent lowers the error, and its kernels go where the twin goes") {
  const auto [entries, queries, dim] = GENERATE(table<int64_t, int64_t, int64_t>({{9, 200, 7}, {33, 700, 72}}));
  CAPTURE(entries, queries, dim);
  at::manual_seed(entries);
  const KeyDescent descent = descent_of(entries, queries, dim, 40);
  const KeyMoves expected = [&] {
    const KernelScope twins(Kernels::reference);
    return descend(descent);
  }();
  const KeyMoves none{at::zeros_like(descent.values), descent.first_bias};
  CHECK(error_after(descent, expected, queries).item<double>() <
        0.5 * error_after(descent, none, queries).item<double>());
  on_every_instruction_set([&] {
    const KeyMoves moves = descend(descent);
    CHECK(relative_error(moves.keys, expected.keys) < 0.02);
    CHECK(relative_error(moves.bias, expected.bias) < 0.02);
  });
}

TEST_CASE("keys that are rounded for their queries change those logits less") {
  const RowFormat format{GENERATE(RowType::int4, RowType::int2), GENERATE(40, 64)};
  at::manual_seed(format.dim);
  const at::Tensor keys = at::randn({2, 50, format.dim});
  const at::Tensor queries =
      at::randn({2, 300, 6}).matmul(at::randn({2, 6, format.dim})) + 0.3 * at::randn({2, 300, format.dim});
  const at::Tensor calibration = calibrate(keys, keys, queries.square().mean(1).sqrt());
  const at::Tensor stored = to_stored_keys(keys, calibration);
  const auto logit_error = [&](const at::Tensor& rows) {
    const at::Tensor error = to_plain_keys(decode_rows(rows, format), calibration) - keys;
    return at::bmm(queries, error.transpose(1, 2)).norm().item<double>();
  };
  const at::Tensor covariance = at::bmm(queries.transpose(1, 2), queries);
  CHECK(logit_error(encode_keys(stored, calibration, covariance, format)) <
        0.7 * logit_error(encode_rows(stored, format)));
}

TEST_CASE("rows get the very codes from every kernel that they get from the twin") {
  const RowFormat format{GENERATE(RowType::int4, RowType::int3, RowType::int2), 23};
  const at::Tensor vectors = at::randn({9, format.dim});
  vectors[0].zero_();
  vectors[1][3] = NAN;
  const at::Tensor expected = [&] {
    const KernelScope twins(Kernels::reference);
    return encode_rows(vectors, format);
  }();
  on_every_instruction_set([&] { CHECK(encode_rows(vectors, format).equal(expected)); });
}
