#pragma once

#include <kvpress/ops/linear.hpp>
#include <kvpress/press/rereading.hpp>
#include <numbers>

// Least squares that make a few entries act as many did. All tensors are float32, and begin with some heads.
namespace kvpress::fitting {

/// Lower logits, below a query's highest, are raised to this. They weigh nothing either way, but a CPU is slow with the
/// subnormal numbers that their squares would be.
constexpr double lowest_logit = -20;

/// What attention over a chunk of entries gave to some queries.
struct AttentionTarget {
  at::Tensor queries;    ///< [heads, queries, dim], scaled
  at::Tensor emphasis;   ///< [heads, queries, 1]
  at::Tensor log_total;  ///< [heads, queries, 1]: the log of the softmax's denominator
  at::Tensor mass;       ///< [heads, queries, 1]: the chunk's share of the attention
  at::Tensor output;     ///< [heads, queries, dim]: its share of the output
};

/// Runs of heads to work on at once: all on a GPU, and one on a CPU, whose caches hold no more.
inline std::vector<EntryRange> head_batches(const Layer& layer) {
  return EntryRange{0, layer.heads()}.split(layer.device().is_cpu() ? 1 : layer.heads());
}

/// `probes`, for which all of the layer but `chunk` counts as elsewhere. The sinks stand for that, as a softmax over
/// the whole context would take quadratic time.
inline ProbeQueries for_chunk(ProbeQueries probes, const LayerView& all, EntryRange chunk) {
  constexpr int64_t sinks = 4;
  if (chunk.begin == 0) return probes;
  const at::Tensor keys = all.slice(0, std::min(sinks, chunk.begin), 0).keys();
  probes.elsewhere = at::logaddexp(probes.elsewhere, at::bmm(probes.queries, keys.transpose(1, 2)).logsumexp(2));
  return probes;
}

/// `left` ([heads, rows, width]) times the transpose of `right` ([heads, columns, width]). On a CPU the library's own
/// kernel is up to twice as quick as LibTorch's.
inline at::Tensor times_transposed(const at::Tensor& left, const at::Tensor& right) {
  if (!left.is_cpu() || left.size(0) > 1) return at::bmm(left, right.transpose(1, 2));
  const ops::Projection projection{right[0].contiguous()};
  return ops::linear(left[0].contiguous(), {&projection, 1}).unsqueeze(0);
}

/// The attention of some probes over a chunk of entries.
class ChunkAttention {
 public:
  /// The first `sinks` of `keys` ([heads, entries, dim]) are where a query rests when it looks for nothing.
  ChunkAttention(const ProbeQueries& probes, const at::Tensor& keys, int64_t sinks) : queries_(probes.queries) {
    // One more key, which stands for all that is elsewhere.
    const at::Tensor logits = times_transposed(queries_, at::constant_pad_nd(keys, {0, 0, 0, 1}));
    logits.select(2, -1).copy_(probes.elsewhere);
    const at::Tensor peak = logits.amax(2, true);
    unscaled_ = logits.sub_(peak).clamp_min_(lowest_logit).exp_();
    total_ = unscaled_.sum(2, true);
    log_total_ = peak + total_.log();
    interest_ = unscaled_.slice(2, sinks, -1).norm(2, 2, true) / total_;
  }

  /// What the attention gave to at most `count` queries a head, which stand for all. Most queries rest on a sink or on
  /// their own probe, so those that read the chunk are preferred: priority sampling, https://arxiv.org/abs/cs/0509026
  AttentionTarget target(const at::Tensor& values, int64_t count) const {
    const auto [rows, stands_for] = sample(count);
    const auto sampled = [&rows](const at::Tensor& all) {
      return all.flatten(0, 1).index_select(0, rows).unflatten(0, {all.size(0), -1});
    };
    // A row of zeros for what is elsewhere.
    const at::Tensor padded_values = at::constant_pad_nd(values, {0, 0, 0, 1});
    const at::Tensor unscaled = sampled(unscaled_);
    const at::Tensor total = sampled(total_);
    return {.queries = sampled(queries_),
            .emphasis = stands_for.sqrt(),
            .log_total = sampled(log_total_),
            .mass = 1 - unscaled.slice(2, -1) / total,
            .output = times_transposed(unscaled, padded_values.transpose(1, 2)).div_(total)};
  }

  /// [heads, entries]: the sum of the squares of each entry's weights. They take the place of the weights.
  at::Tensor squared_weights() && {
    return at::bmm(total_.pow(-2).transpose(1, 2), unscaled_.square_()).squeeze(1).slice(1, 0, -1);
  }

 private:
  /// Rows among the queries of all heads, and how many queries each stands for: [heads, count, 1].
  std::pair<at::Tensor, at::Tensor> sample(int64_t count) const {
    constexpr double least_of_mean = 0.05;
    const int64_t all = queries_.size(1);
    const at::TensorOptions indices = queries_.options().dtype(at::kLong);
    if (all <= count) return {at::arange(queries_.size(0) * all, indices), at::ones_like(total_)};
    const at::Tensor interest = interest_ + least_of_mean * interest_.mean(1, true);
    // The golden ratio gives evenly spread numbers in (0, 1], the same on every device.
    const at::Tensor draws = (1 - (at::arange(all, at::kDouble) * std::numbers::phi).frac()).to(at::kFloat);
    const auto [priorities, places] = (interest / upload(draws.unsqueeze(1), interest.device())).topk(count + 1, 1);
    const at::Tensor chosen = places.slice(1, 0, count);
    return {(chosen + all * at::arange(queries_.size(0), indices).view({-1, 1, 1})).flatten(),
            (priorities.slice(1, count) / interest.gather(1, chosen)).clamp_min(1)};
  }

  at::Tensor queries_;
  at::Tensor unscaled_;   ///< [heads, queries, entries + 1]: divided by total_, they are the attention weights
  at::Tensor total_;      ///< [heads, queries, 1], like the rest
  at::Tensor log_total_;  ///< Of the softmax's denominator
  at::Tensor interest_;   ///< How sharply each query reads the chunk
};

/// The entries that stay, padded to one count for all heads.
class Survivors {
 public:
  /// `mask` is [heads, entries], on the CPU.
  Survivors(const at::Tensor& mask, at::Device device) {
    const at::Tensor order = (~mask).to(at::kByte).argsort(/*stable=*/true, 1);
    const at::Tensor chosen = order.slice(1, 0, mask.sum(1).max().item<int64_t>());
    const at::Tensor is_real = mask.gather(1, chosen);
    rows_ = upload((chosen + at::arange(mask.size(0)).unsqueeze(1) * mask.size(1)).flatten(), device);
    is_real_ = upload(is_real, device);
    real_rows_ = upload(is_real.flatten().nonzero().flatten(), device);
  }

  bool empty() const { return is_real_.size(1) == 0; }
  /// [heads, count], bool
  const at::Tensor& is_real() const { return is_real_; }
  /// [heads, entries, ...] to [heads, count, ...]
  at::Tensor of(const at::Tensor& all) const {
    return all.flatten(0, 1).index_select(0, rows_).unflatten(0, is_real_.sizes());
  }
  /// [heads, count, ...] to packed rows, without the padding
  at::Tensor packed(const at::Tensor& padded) const { return padded.flatten(0, 1).index_select(0, real_rows_); }

 private:
  at::Tensor rows_;
  at::Tensor is_real_;
  at::Tensor real_rows_;
};

/// Solves `gram` × step = `gradient` with a ridge, which holds entries that the queries hardly read to what they were.
/// `more_ridge` is [heads, 1].
inline at::Tensor ridge_step(const at::Tensor& gram, const at::Tensor& gradient, const at::Tensor& is_real,
                             const at::Tensor& more_ridge) {
  constexpr double of_median = 0.1;
  constexpr double of_own = 1e-3;  // Keeps the system sound in float32 beside a sink.
  constexpr double least = 1e-12;
  const at::Tensor diagonal = gram.diagonal(0, 1, 2);
  const at::Tensor falling = std::get<0>(diagonal.sort(1, /*descending=*/true));
  const at::Tensor median = falling.gather(1, is_real.sum(1, true).div(2, "floor"));
  const at::Tensor system = gram + at::diag_embed(of_median * median + of_own * diagonal + least + more_ridge);
  load_solvers(system.device());
  const at::Tensor factor = std::get<0>(at::linalg_cholesky_ex(system));
  const at::Tensor half = at::linalg_solve_triangular(factor, gradient, /*upper=*/false);
  return at::linalg_solve_triangular(factor.transpose(1, 2), half, /*upper=*/true);
}

/// What fit() gives the entries that stay.
struct FittedEntries {
  at::Tensor bias;    ///< [heads, count]
  at::Tensor values;  ///< [heads, count, dim]
};

/// Biases with which `keys` ([heads, count, dim]) take the chunk's share of each query's attention, and then values
/// with which they give its output. Both stay near what they were where the queries say little.
///
/// A head may be left with a few entries that the queries hardly read. Those would need huge values to stand in for the
/// rest, and ruin any other query. `caution` bounds their change to about count / sqrt(caution) times a value's size.
inline FittedEntries fit(const AttentionTarget& target, const at::Tensor& keys, const at::Tensor& values,
                         const at::Tensor& is_real, double caution = 0) {
  constexpr double most_factor = 20;
  // A rounded key's logit may pass the total, though not by much.
  constexpr double highest_logit = 5;
  const auto as_row = [](const at::Tensor& by_query) { return by_query.transpose(1, 2); };
  const at::Tensor emphasis = as_row(target.emphasis);
  // [heads, count, queries]
  const at::Tensor weights = times_transposed(keys, target.queries).sub_(as_row(target.log_total));
  weights.clamp_(lowest_logit, highest_logit).exp_().mul_(emphasis).mul_(is_real.unsqueeze(2).to(at::kFloat));
  const at::Tensor gram = times_transposed(weights, weights);

  const at::Tensor missing_mass = as_row(target.mass) * emphasis - weights.sum(1, true);
  const at::Tensor more_ridge = caution * missing_mass.square().sum(2) / is_real.sum(1, true).clamp_min(1).square();
  const at::Tensor steps = ridge_step(gram, at::bmm(weights, as_row(missing_mass)), is_real, more_ridge);
  const at::Tensor factors = (1 + steps).clamp(1 / most_factor, most_factor);

  // What mass is still amiss changes the softmax's denominator, which the values make up for.
  const at::Tensor denominator = emphasis * (1 - as_row(target.mass)) + at::bmm(as_row(factors), weights);
  const at::Tensor wanted = as_row(target.output) * denominator;
  const at::Tensor biased_gram = gram * factors * as_row(factors);
  const at::Tensor gradient = factors * times_transposed(weights, wanted) - at::bmm(biased_gram, values);
  return {factors.squeeze(2).log(), values + ridge_step(biased_gram, gradient, is_real, more_ridge)};
}

}  // namespace kvpress::fitting
