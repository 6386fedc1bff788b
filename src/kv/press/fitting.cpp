#include <ATen/ATen.h>

#include <kvpress/press/fitting.hpp>
#include <kvpress/press/rereading.hpp>
#include <numbers>

#include "ops/linear_into.hpp"

namespace kvpress::fitting {
namespace {

/// The queries are dealt into this many piles, which are studied and sampled apart.
constexpr int64_t piles = 4;

constexpr int64_t in_one_pile(int64_t queries) { return (queries + piles - 1) / piles; }

/// The attention of some piles of queries. Its tensors are [heads, piles, queries, ...].
class PileAttention {
 public:
  PileAttention(const ProbeQueries& probes, const at::Tensor& keys, const at::Tensor& bias, int64_t sinks)
      : queries_(probes.queries) {
    const at::Tensor logits = times_transposed(queries_.flatten(1, 2), keys).add_(bias.unsqueeze(1));
    unscaled_ = logits.unflatten(1, {queries_.size(1), -1});
    const at::Tensor peak = at::maximum(unscaled_.amax(3, true), probes.elsewhere);
    own_ = exponentiate(unscaled_, -peak).sum(3, true);
    total_ = own_ + (probes.elsewhere - peak).exp();
    log_total_ = peak + total_.log();
    interest_ = unscaled_.slice(3, sinks).norm(2, 3, true) / total_;
  }

  /// Most queries rest on a sink or on their own probe, so those that read the chunk are preferred: priority sampling,
  /// https://arxiv.org/abs/cs/0509026. `draws` ([queries, 1]) are in (0, 1], `order` shuffles those
  /// that are taken, and `value_columns` are [heads, dim, entries].
  void sample_into(const AttentionTarget& target, const at::Tensor& draws, const at::Tensor& order,
                   const at::Tensor& value_columns) const {
    constexpr double least_of_mean = 0.05;
    // Else a few sharp queries would decide the fit, and real questions are vaguer than a repetition.
    constexpr double evening_power = -0.6;
    const at::Tensor mean = interest_.mean(2, true).clamp_min(1e-20);
    const at::Tensor interest = interest_ / mean + least_of_mean;
    const int64_t count = target.queries.size(2);
    // One more priority, of 0, is the bar if all are taken.
    const auto [priorities, places] = at::constant_pad_nd(interest / draws, {0, 0, 0, 1}).topk(count + 1, 2);
    const at::Tensor first_rows = at::arange(0, interest.numel(), interest.size(2), places.options());
    const at::Tensor rows = (places.index_select(2, order).flatten(0, 1) + first_rows.view({-1, 1, 1})).flatten();
    const auto sampled = [&](const at::Tensor& all) {
      return all.flatten(0, 2).index_select(0, rows).unflatten(0, {all.size(0), all.size(1), count});
    };
    const at::Tensor own_interest = sampled(interest);
    const at::Tensor stands_for = (priorities.slice(2, count) / own_interest).clamp_min(1);
    const at::Tensor total = sampled(total_);
    const at::Tensor output = times_transposed(sampled(unscaled_).flatten(1, 2), value_columns);
    target.queries.copy_(sampled(queries_));
    target.emphasis.copy_((stands_for * own_interest.pow(evening_power)).sqrt());
    target.log_total.copy_(sampled(log_total_));
    target.mass.copy_(sampled(own_) / total);
    target.output.copy_(output.view(target.output.sizes()).div_(total));
  }

  /// [heads, piles, 1, entries]. They take the place of the weights.
  at::Tensor squared_weights() && { return at::matmul(total_.pow(-2).transpose(2, 3), unscaled_.square_()); }

 private:
  at::Tensor queries_;
  at::Tensor unscaled_;   ///< Divided by total_, they are the attention weights.
  at::Tensor own_;        ///< Their sum
  at::Tensor total_;      ///< With what goes elsewhere
  at::Tensor log_total_;  ///< Of the softmax's denominator
  at::Tensor interest_;   ///< How sharply each query reads the chunk
};

/// Of `gram` with a ridge, which holds entries that the queries hardly read to what they were: `of_median` of the
/// diagonal, and `more_ridge` ([heads, 1]).
at::Tensor ridged_cholesky(const at::Tensor& gram, const at::Tensor& is_real, double of_median,
                           const at::Tensor& more_ridge) {
  constexpr double of_own = 1e-3;  // Keeps the system sound in float32 beside a sink.
  constexpr double least = 1e-12;
  const at::Tensor diagonal = gram.diagonal(0, 1, 2);
  const at::Tensor falling = std::get<0>(diagonal.sort(1, /*descending=*/true));
  const at::Tensor median = falling.gather(1, is_real.sum(1, true).div(2, "floor"));
  const at::Tensor system = gram.clone();
  system.diagonal(0, 1, 2).add_(of_median * median + of_own * diagonal + least + more_ridge);
  load_solvers(system.device());
  // It is symmetric, and LAPACK goes by columns.
  return std::get<0>(at::linalg_cholesky_ex(system.transpose(1, 2)));
}

/// `rows` times their transpose. `narrow` are the same in bfloat16.
at::Tensor gram_of(const at::Tensor& rows, const at::Tensor& narrow) {
  constexpr int64_t band_rows = 128;
  const int64_t count = rows.size(1);
  if (!rows.is_cpu() || count <= band_rows) return times_transposed(rows, narrow);
  // A CPU has no launches to save, and computes only one of the two equal halves.
  at::Tensor gram = at::empty({rows.size(0), count, count}, rows.options());
  for (int64_t first = 0; first < count; first += band_rows) {
    const at::Tensor band = times_transposed(rows.slice(1, first), narrow.slice(1, first, first + band_rows));
    gram.slice(1, first).slice(2, first, first + band_rows).copy_(band);
    gram.slice(2, first).slice(1, first, first + band_rows).copy_(band.transpose(1, 2));
  }
  return gram;
}

at::Tensor solved(const at::Tensor& factor, const at::Tensor& right_side) {
  const at::Tensor half = at::linalg_solve_triangular(factor, right_side, /*upper=*/false);
  return at::linalg_solve_triangular(factor.transpose(1, 2), half, /*upper=*/true);
}

}  // namespace

AttentionTarget AttentionTarget::empty(int64_t heads, int64_t queries, int64_t dim, at::Device device) {
  const auto room = [&](int64_t width, at::ScalarType type) {
    return at::empty({heads, piles * in_one_pile(queries), width}, at::TensorOptions(device).dtype(type));
  };
  return {room(dim, at::kBFloat16), room(1, at::kFloat), room(1, at::kFloat), room(1, at::kFloat),
          room(dim, at::kBFloat16)};
}

at::Tensor times_transposed(const at::Tensor& left, const at::Tensor& right) {
  if (left.is_cpu()) {
    // The library's own kernel is up to twice as quick as LibTorch's.
    const at::Tensor inputs = left.to(at::kFloat).contiguous();
    const at::Tensor weights = right.contiguous();
    at::Tensor product = at::empty({left.size(0), left.size(1), right.size(1)}, inputs.options());
    for (int64_t head = 0; head < left.size(0); ++head) {
      const ops::Projection projection{weights[head]};
      ops::linear_into(product[head], inputs[head], {&projection, 1});
    }
    return product;
  }
  if (right.scalar_type() == at::kBFloat16) return at::bmm(left.to(at::kBFloat16), right.transpose(1, 2), at::kFloat);
  return at::bmm(left.to(at::kFloat), right.transpose(1, 2).to(at::kFloat));
}

at::Tensor exponentiate(const at::Tensor& logits, const at::Tensor& offset) {
  constexpr double lowest = -20;
  constexpr double highest = 6;  // A key that was moved or rounded may pass the total, though not by much.
  // A CPU takes half the time for powers of two.
  constexpr double to_binary = std::numbers::log2e;
  at::Tensor binary = logits;
  at::add_out(binary, offset * to_binary, logits, to_binary).clamp_(lowest * to_binary, highest * to_binary).exp2_();
  return logits;
}

at::Tensor study_attention(Runner& runner, const ProbeQueries& probes, const PaddedEntries& entries, int64_t sinks,
                           bool are_bfloat16, const AttentionTarget& target) {
  const at::Device device = entries.keys.device();
  const int64_t heads = entries.keys.size(0);
  const int64_t asked = probes.queries.size(1);
  const int64_t in_pile = in_one_pile(std::max(asked, target.queries.size(1)));
  const at::Tensor deal = upload((at::arange(in_pile * piles) % asked).view({in_pile, piles}).t().flatten(), device);
  const auto by_pile = [](const at::Tensor& by_query) { return by_query.unflatten(1, {piles, -1}); };
  // Rounded now as they will be kept, so that the fit sees the very logits that the target had.
  const ProbeQueries dealt{by_pile(probes.queries.to(at::kBFloat16).index_select(1, deal)),
                           by_pile(probes.elsewhere.index_select(1, deal).unsqueeze(2))};
  const at::Tensor draws = upload((1 - evenly_spread(in_pile, std::numbers::phi)).unsqueeze(1), device);
  const at::Tensor order =
      upload(evenly_spread(target.queries.size(1) / piles, std::numbers::phi).argsort(/*stable=*/true), device);
  const at::ScalarType type = are_bfloat16 ? at::kBFloat16 : at::kFloat;
  const at::Tensor keys = entries.keys.to(type);
  const at::Tensor value_columns = entries.values.to(type).transpose(1, 2).contiguous();
  const at::Tensor squares = at::empty({heads, piles, 1, keys.size(1)}, entries.keys.options());

  const bool by_heads = device.is_cpu();
  const int64_t parts = by_heads && in_pile * piles * keys.size(1) > cached_weights ? piles : 1;
  for_each_job(runner, device, by_heads ? heads * parts : 1, [&](int64_t job) {
    const auto own_head = [&](const at::Tensor& all) { return by_heads ? all.narrow(0, job / parts, 1) : all; };
    const auto own_pile = [&](const at::Tensor& all) {
      return parts > 1 ? own_head(all).narrow(1, job % parts, 1) : own_head(all);
    };
    PileAttention attention({own_pile(dealt.queries), own_pile(dealt.elsewhere)}, own_head(keys),
                            own_head(entries.bias), sinks);
    attention.sample_into(target.with_each([&](const at::Tensor& all) { return own_pile(by_pile(all)); }), draws, order,
                          own_head(value_columns));
    own_pile(squares).copy_(std::move(attention).squared_weights());
  });
  return squares.sum({1, 2});
}

Fit fit(const AttentionTarget& target, PaddedEntries& entries, const Caution& caution) {
  constexpr double least_factor = 0.05;
  const auto as_row = [](const at::Tensor& by_query) { return by_query.transpose(1, 2); };
  // [heads, count, queries]
  const at::Tensor weights = times_transposed(entries.keys, target.queries);
  exponentiate(weights.add_(as_row(target.emphasis.log() - target.log_total)), entries.bias.unsqueeze(2));
  const at::Tensor missing_mass = target.mass * target.emphasis - as_row(weights.sum(1, true));
  // All products see the same rounded weights, so they are exact for a problem that is almost the same.
  const at::Tensor narrow = weights.to(at::kBFloat16);
  const at::Tensor gram = gram_of(weights.copy_(narrow), narrow);

  const at::Tensor count = entries.is_real.sum(1, true).clamp_min(1);
  const at::Tensor more_ridge = caution.of_sparse_heads * missing_mass.square().sum(1) / count.square();
  const at::Tensor steps = solved(ridged_cholesky(gram, entries.is_real, caution.of_biases, more_ridge),
                                  as_row(times_transposed(as_row(missing_mass), narrow)));
  const at::Tensor factors = (1 + steps).clamp(least_factor, caution.most_factor);

  // What mass is still amiss changes the softmax's denominator, which the values make up for.
  const at::Tensor denominator = target.emphasis * (1 - target.mass) + as_row(at::bmm(as_row(factors), weights));
  const at::Tensor wanted = as_row((target.output * denominator).to(at::kBFloat16));
  gram.mul_(factors).mul_(as_row(factors));
  const at::Tensor gradient =
      factors * times_transposed(weights, wanted) - times_transposed(gram, as_row(entries.values));
  const at::Tensor cholesky = ridged_cholesky(gram, entries.is_real, caution.of_values, more_ridge);
  const at::Tensor bias_change = factors.squeeze(2).log();
  entries.bias = entries.bias + bias_change;
  entries.values = entries.values + solved(cholesky, gradient);
  return {weights, bias_change, cholesky};
}

}  // namespace kvpress::fitting
