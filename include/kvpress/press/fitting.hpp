#pragma once

#include <kvpress/press/runner.hpp>

// Least squares that make a few entries act as many did. Tensors are float32 unless stated.
namespace kvpress::fitting {

/// What attention over a chunk of entries gave to a sample of queries. Any run of them is a fair sample too.
struct AttentionTarget {
  at::Tensor queries;    ///< [heads, queries, dim], scaled
  at::Tensor emphasis;   ///< [heads, queries, 1]
  at::Tensor log_total;  ///< [heads, queries, 1]: the log of the softmax's denominator
  at::Tensor mass;       ///< [heads, queries, 1]: the chunk's share of the attention
  at::Tensor output;     ///< [heads, queries, dim]: its share of the output

  /// Room for at least `queries` for each head, with the wide tensors in bfloat16.
  static AttentionTarget empty(int64_t heads, int64_t queries, int64_t dim, at::Device device);
  /// What that takes for each head and query.
  static constexpr int64_t query_bytes(int64_t dim) { return 4 * dim + 12; }

  AttentionTarget with_each(const std::function<at::Tensor(const at::Tensor&)>& change) const {
    return {change(queries), change(emphasis), change(log_total), change(mass), change(output)};
  }
};

/// The entries of some heads, padded to one count.
struct PaddedEntries {
  at::Tensor keys;     ///< [heads, count, dim]
  at::Tensor values;   ///< [heads, count, dim]
  at::Tensor bias;     ///< [heads, count]. That of padding hides it from every query.
  at::Tensor is_real;  ///< [heads, count], bool
};

/// So many attention weights stay in a CPU core's cache while they are worked on.
constexpr int64_t cached_weights = int64_t{1} << 17;

/// Heads that are worked on at once. Their entries are among packed ones, which have all heads one after another.
class HeadBatch {
 public:
  /// `lengths` are those of all heads.
  HeadBatch(std::span<const int64_t> heads, std::span<const int64_t> lengths, at::Device device);
  /// All heads as one batch.
  static HeadBatch of_all(std::span<const int64_t> lengths, at::Device device);
  /// For the heads that have entries, longest first. A batch has as many of about one length as have room for their
  /// weights from so many `queries`, which on a CPU is often one.
  static std::vector<HeadBatch> cut(std::span<const int64_t> lengths, int64_t queries, at::Device device);

  /// [heads, count], on the CPU: each entry's packed row, or -1 for padding.
  const at::Tensor& rows() const { return host_rows_; }
  /// Its part of [all heads, ...], which may be a view.
  at::Tensor own(const at::Tensor& by_head) const {
    return heads_.size(0) == 1 ? by_head.narrow(0, first_head_, 1) : by_head.index_select(0, heads_);
  }
  AttentionTarget own(const AttentionTarget& target) const;
  /// With the biases in `packed`, if it has any.
  PaddedEntries padded(const Entries& packed) const;
  /// [heads, count, ...] to its own packed rows.
  at::Tensor packed(const at::Tensor& padded) const { return padded.flatten(0, 1).index_select(0, real_places_); }
  /// Writes `padded` into those rows of `all`, in that one's type.
  void put(const at::Tensor& all, const at::Tensor& padded) const;

 private:
  int64_t first_head_;
  at::Tensor host_rows_;
  at::Tensor heads_;
  at::Tensor rows_;
  at::Tensor is_real_;
  at::Tensor real_places_;
  at::Tensor real_rows_;
};

/// Calls `work` for each of `count` jobs: side by side on a CPU, and in turn on a GPU. `runner` pauses now and then.
void for_each_job(Runner& runner, at::Device device, int64_t count, const std::function<void(int64_t job)>& work);

/// `left` ([heads, rows, width]) times the transpose of `right` ([heads, columns, width]), in float32. If `right` is
/// bfloat16, `left` may be rounded to that too.
at::Tensor times_transposed(const at::Tensor& left, const at::Tensor& right);

/// Turns `logits` into exp(logits + offset), in place, within bounds that keep squares normal and sums finite.
at::Tensor exponentiate(const at::Tensor& logits, const at::Tensor& offset);

/// Fills `target` from the attention of `probes` over `entries`, of which the first `sinks` are where a query rests
/// when it looks for nothing. Returns [heads, count]: the sum of the squares of each entry's weights. With
/// `are_bfloat16`, the keys and values lose nothing in that type, whose products are quicker.
at::Tensor study_attention(Runner& runner, const ProbeQueries& probes, const PaddedEntries& entries, int64_t sinks,
                           bool are_bfloat16, const AttentionTarget& target);

/// How near fit() holds entries to what they were.
struct Caution {
  // Ridges, as shares of how much the queries read the median entry
  double of_biases = 0.1;
  double of_values = 0.1;
  double most_factor = 20;  ///< For the attention that an entry gets
  /// A head may be left with a few entries that the queries hardly read. Those would need huge values to stand in for
  /// the rest, and ruin any other query. This bounds their change to about count / sqrt(it) times a value's size.
  double of_sparse_heads = 0;
};

/// What fit() has worked out on its way.
struct Fit {
  at::Tensor weights;      ///< [heads, count, queries]: the attention before the fit, times the emphasis
  at::Tensor bias_change;  ///< [heads, count]
  at::Tensor cholesky;     ///< [heads, count, count]: the factor of the values' normal equations
};

/// Gives `entries` the biases with which they take the chunk's share of each query's attention, and then the values
/// with which they give its output. Both stay near what they were where the queries say little.
Fit fit(const AttentionTarget& target, PaddedEntries& entries, const Caution& caution);

}  // namespace kvpress::fitting
