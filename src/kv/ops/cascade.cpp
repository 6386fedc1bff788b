#include "ops/cascade.hpp"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

#include "ops/cuda/ops.hpp"
#include "ops/fused_attention.hpp"
#include "ops/parts.hpp"
#include "ops/tensor_cores.hpp"

namespace kvpress::ops {
namespace {

/// Flash attention gives a block this many queries, and all of a task's keys.
constexpr int64_t block_queries = 128;
/// Several rounds of blocks, so that a last, short one costs little.
constexpr int64_t blocks_per_multiprocessor = 8;
/// Each split has its own copy of the queries and its own results, which cost as much as some 200 keys.
constexpr int64_t least_split_keys = 1024;

int64_t longest_of(Heads heads) { return std::ranges::max(heads, {}, &Segment::length).length; }

/// Lists of entries, each of which some queries attend to as one.
class KeyLists {
 public:
  /// `lists` are segments of `keys` and `values`.
  struct Rows {
    at::Tensor keys;
    at::Tensor values;
    std::vector<Segment> lists;
  };

  /// To the current list. The part must outlive this.
  void add(const CachedHeads& part, int64_t head, Segment rows) {
    if (rows.length == 0) return;
    pieces_.push_back({&part, head, rows});
    current_.length += rows.length;
  }
  void end_list() { current_ = {lists_.emplace_back(current_).end(), 0}; }

  bool empty() const { return pieces_.empty(); }
  std::span<const Segment> lists() const { return lists_; }

  /// Of the rows that fused attention gets.
  int64_t width(int64_t dim) const {
    const auto is_biased = [](const HeadRows& piece) { return piece.part->bias.defined(); };
    return in_whole_words(dim) + (std::ranges::any_of(pieces_, is_biased) ? word_channels : 0);
  }

  /// Where they lie if that will do, and else copied by one kernel.
  Rows rows(at::ScalarType type, float bias_factor) const {
    const CachedHeads& first = *pieces_[0].part;
    if (are_readable_in_place(type)) {
      Rows in_place{first.keys, first.values, lists_};
      for (auto piece = pieces_.begin(); Segment& list : in_place.lists)
        list = list.length > 0 ? piece++->rows : Segment();
      return in_place;
    }
    const auto plane = [&] {
      return at::empty({current_.offset, width(first.format.dim)}, first.keys.options().dtype(type));
    };
    const UnpackedRows unpacked{plane(), plane(), bias_factor};
    cuda::backend()->ops.gpu_only->unpack_heads(pieces_, unpacked);
    return {unpacked.keys, unpacked.values, lists_};
  }

 private:
  /// A list takes a part once, so each is then one piece.
  bool are_readable_in_place(at::ScalarType type) const {
    const CachedHeads& part = *pieces_[0].part;
    return std::ranges::all_of(pieces_, [&](const HeadRows& piece) { return piece.part == &part; }) && is_plain(part) &&
           !part.bias.defined() && part.keys.scalar_type() == type && has_aligned_words(part.keys) &&
           has_aligned_words(part.values);
  }

  std::vector<HeadRows> pieces_;
  std::vector<Segment> lists_;  ///< As if the pieces lay one after another
  Segment current_;
};

class Cascade {
 public:
  Cascade(const at::Tensor& queries, std::span<const AttentionSequence> sequences, const AttentionOptions& options)
      : queries_(queries),
        sequences_(sequences),
        options_(options),
        type_(product_type(queries.scalar_type(), sequences[0].cache)),
        heads_(std::ssize(sequences[0].cache.heads)),
        group_(queries.size(1) / heads_),
        bias_query_(std::exp2(std::ceil(-std::log2(options.scale)))) {
    list_keys();
  }

  at::Tensor run() const {
    const int64_t splits = shared_.empty() ? 1 : splits_for(shared_.lists());
    const at::Tensor staged = staged_queries(splits);
    PartialAttention partial;
    attend_to_own(staged[0], partial);
    if (!shared_.empty()) attend_to_shared(staged, at::ceil_div(longest_of(shared_.lists()), splits), partial);
    at::Tensor output = at::empty(queries_.sizes(), queries_.options());
    cuda::backend()->ops.gpu_only->merge_attention(partial, output);
    return output;
  }

 private:
  int64_t tokens() const { return queries_.size(0); }
  int64_t dim() const { return queries_.size(2); }
  float bias_factor() const { return static_cast<float>(1 / (options_.scale * bias_query_)); }

  /// Into how many pieces the longest of `heads` must be cut for a GPU to have enough blocks.
  int64_t splits_for(Heads heads) const {
    const int64_t blocks = blocks_per_multiprocessor * cuda::backend()->multiprocessors(queries_.device());
    const int64_t work = total_length(heads) * at::ceil_div(tokens() * group_, block_queries);
    return std::clamp<int64_t>(longest_of(heads) / std::max(least_split_keys, work / blocks), 1,
                               most_fused_tasks / heads_);
  }

  /// A list for each head in shared_, and for each head and sequence in own_.
  void list_keys() {
    PartRefs in_all = refs_to(sequences_[0].sealed);
    for (const AttentionSequence& sequence : sequences_.subspan(1))
      in_all = divide_parts(sequence.sealed, in_all).shared;
    std::vector<PartRefs> own_parts;
    for (const AttentionSequence& sequence : sequences_) own_parts.push_back(divide_parts(sequence.sealed, in_all).own);
    // A causal task cannot be split. So a lone sequence treats the older entries of a long open part as shared.
    const bool shares_open = sequences_.size() == 1 && options_.sliding_window == 0 &&
                             longest_of(sequences_[0].cache.heads) > tokens() + least_split_keys &&
                             splits_for(sequences_[0].cache.heads) > 1;
    for (int64_t h = 0; h < heads_; ++h) {
      for (const CachedHeads* const part : in_all) shared_.add(*part, h, part->heads[h]);
      for (size_t s = 0; s < sequences_.size(); ++s) {
        for (const CachedHeads* const part : own_parts[s]) own_.add(*part, h, part->heads[h]);
        const CachedHeads& open = sequences_[s].cache;
        const Segment all = open.heads[h];
        const int64_t older = shares_open ? all.length - tokens() : 0;
        shared_.add(open, h, {all.offset, older});
        own_.add(open, h, {all.offset + older, all.length - older});
        own_.end_list();
      }
      shared_.end_list();
    }
  }

  /// [splits, heads, tokens, group, width]. The keys have zeros in all further channels but those of a bias.
  at::Tensor staged_queries(int64_t splits) const {
    const int64_t width = std::max(shared_.width(dim()), own_.width(dim()));
    at::Tensor staged = at::empty({splits, heads_, tokens(), group_, width}, queries_.options().dtype(type_));
    staged.slice(4, 0, dim()).copy_(queries_.unflatten(1, {heads_, group_}).transpose(0, 1));
    if (width > dim()) staged.slice(4, dim()).fill_(bias_query_);
    return staged;
  }

  void attend_to_own(const at::Tensor& staged, PartialAttention& partial) const {
    const auto [keys, values, lists] = own_.rows(type_, bias_factor());
    std::vector<FusedTask> tasks;
    for (const Segment& list : lists) tasks.push_back({sequences_[tasks.size() % sequences_.size()].tokens, list});
    const FusedResult result = fused_attention(staged.flatten(0, 1).slice(2, 0, keys.size(1)), keys, values, tasks,
                                               options_.scale, {.causal = true, .window = options_.sliding_window});
    partial.own = result.output.unflatten(0, {heads_, tokens()});
    partial.own_log_sums = result.log_sums.unflatten(1, {heads_, tokens()});
  }

  /// Nothing is masked here, so all queries of a head are the rows of one task, and read each key together.
  void attend_to_shared(const at::Tensor& staged, int64_t split_keys, PartialAttention& partial) const {
    const auto [keys, values, lists] = shared_.rows(type_, bias_factor());
    const at::IntArrayRef shape = staged.sizes().slice(0, 4);
    std::vector<FusedTask> tasks;
    for (int64_t split = 0; split < shape[0]; ++split) {
      for (const Segment& list : lists) {
        const int64_t skipped = std::min(split * split_keys, list.length);
        tasks.push_back({tokens() * group_, {list.offset + skipped, std::min(split_keys, list.length - skipped)}});
      }
    }
    const FusedResult result = fused_attention(staged.flatten(0, 3).unsqueeze(1).slice(2, 0, keys.size(1)), keys,
                                               values, tasks, options_.scale, {});
    partial.shared = result.output.squeeze(1).unflatten(0, shape);
    partial.shared_log_sums = result.log_sums.view(shape);
    partial.shared_lengths = result.lengths.view(shape.slice(0, 2));
  }

  const at::Tensor& queries_;
  std::span<const AttentionSequence> sequences_;
  AttentionOptions options_;
  at::ScalarType type_;
  int64_t heads_;
  int64_t group_;
  /// What a query has in a bias's channels: a power of two that nearly undoes the scale, so that they keep its range.
  double bias_query_;
  KeyLists shared_;
  KeyLists own_;
};

}  // namespace

at::Tensor attend_in_cascade(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                             const AttentionOptions& options) {
  return Cascade(queries, sequences, options).run();
}

}  // namespace kvpress::ops
