#pragma once

#include "auto/allotment.hpp"

namespace kvpress::fitting {

/// The last fit of the entries that stay in a stack, and their rows as the cache will hold them.
class StackRounding {
 public:
  /// `survivors` are plain, and `is_wide` ([entries], on the CPU) is from their Allotment. With `has_sinks`, each
  /// head's first stays plain.
  StackRounding(const HeadStack& stack, const Entries& survivors, const at::Tensor& is_wide, RowType narrow_type,
                bool has_sinks);

  /// For the heads of `batch`, whose `entries` are among the survivors. The keys are rounded first, so that the biases
  /// and the values make up for that too. With `spares_logits`, their errors go where the queries do not look.
  void round(const HeadBatch& batch, const AttentionTarget& target, PaddedEntries entries, bool spares_logits) const;
  /// Adds the entries, whose positions are in `range`, to the `replacements` of the stack's layers.
  void add_to(std::span<Replacement> replacements, TokenRange range) const;

 private:
  /// The survivors that are stored in one format.
  struct Share {
    RowFormat format;
    at::Tensor places;  ///< [survivors + 1], on the CPU: each one's row among `entries`, or -1, as is the last
    Entries entries;
  };

  /// Calls `write` for each share, with the places of its entries among the batch's padded ones, and among its own.
  void for_each_share(
      const HeadBatch& batch,
      const std::function<void(const Share&, const at::Tensor& from, const at::Tensor& to)>& write) const;

  const HeadStack& stack_;
  bool has_sinks_;
  std::vector<Share> shares_;  ///< The plain one, and then the rounded ones
};

}  // namespace kvpress::fitting
