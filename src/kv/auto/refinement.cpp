#include "auto/refinement.hpp"

#include <kvpress/ops/key_descent.hpp>

namespace kvpress::fitting {

void refine_keys(const AttentionTarget& target, const Fit& fit, PaddedEntries& entries,
                 const at::Tensor& value_variance, int64_t steps) {
  constexpr float logit_step = 0.05F;
  // Against centred queries, a key's step leaves its mean logit to the bias.
  const at::Tensor mean_query = target.queries.mean(1, true);
  const at::Tensor centred = target.queries - mean_query;
  // Any run of the queries is a fair sample.
  const at::Tensor energy = centred.slice(1, 0, 512).square().mean(1) * target.queries.size(2);
  const ops::KeyMoves moves = ops::descend({.weights = fit.weights,
                                            .values = entries.values.contiguous(),
                                            .queries = centred.to(at::kBFloat16),
                                            .output = target.output,
                                            .elsewhere = 1 - target.mass.squeeze(2),
                                            .emphasis = target.emphasis.squeeze(2),
                                            .mass_weight = value_variance.squeeze(1),
                                            .first_bias = fit.bias_change,
                                            .key_rates = logit_step * energy.clamp_min(1e-12).rsqrt(),
                                            .bias_rate = logit_step,
                                            .steps = steps});
  entries.keys = entries.keys + moves.keys;
  entries.bias = entries.bias + moves.bias - fit.bias_change - (moves.keys * mean_query).sum(2);
}

at::Tensor loss_without_each(const Fit& fit, const at::Tensor& values) {
  const at::Tensor identity = at::eye(fit.cholesky.size(1), values.options()).expand_as(fit.cholesky);
  const at::Tensor inverse_diagonal =
      at::linalg_solve_triangular(fit.cholesky, identity, /*upper=*/false).square_().sum(1);
  return values.square().sum(2) / inverse_diagonal;
}

}  // namespace kvpress::fitting
