#pragma once

#include <kvpress/cache/shared_block.hpp>

#include "cache/cache_part.hpp"
#include "cache/rounding.hpp"
#include "ops/batch_edits.hpp"
#include "ops/decode_table.hpp"

namespace kvpress::detail {

/// Joining small parts copies what forks may share, so it stops at this many tokens.
constexpr int64_t most_joined_tokens = 2048;

/// How firmly a sealed part is held against presses. Each is firmer than the one before.
enum class Hold {
  open,     ///< Sealed only to be shared. If more context follows in the same span, its entries compete again.
  pressed,  ///< A ratio is done with it. A budget or a decoding press may still take it back into the tail.
  fixed,    ///< Protected: no press evicts from it.
};

struct SealedPart {
  CachePart rows;
  Hold hold;
};

/// How far a layer's entries have been rounded.
struct RoundingProgress {
  int64_t until = 0;    ///< Exact entries before this position stay exact, so none is ever rounded twice.
  int64_t horizon = 0;  ///< The last rounded part's calibration was made for the positions before this one.
};

/// One sequence's entries in one layer: sealed parts, which its forks share, and a tail of its own, which takes new
/// tokens and is all that a press sees.
///
/// The parts that are not fixed are in the order of their tokens, and the tail follows them. Fixed ones may lie
/// anywhere between those tokens.
///
/// Rounded parts hold entries that were withdrawn from the others. Such an entry still belongs to the part that covers
/// its position, and has that part's hold.
class LayerCache {
 public:
  LayerCache(int64_t heads, RowFormat format, at::Device device, ByteMeter& meter);
  /// Takes the very planes of `source`, which must stay as it is while the tail has them. Until copy_tail(),
  /// replace_tail() or set_tail_aside(), the only edit allowed is to append.
  void borrow(const LayerCache& source);
  /// Makes a cache that has borrowed a fork.
  void copy_tail() { tail_ = tail_.fork(*meter_); }
  /// Puts the tail among the sealed parts as it is, and starts an empty one.
  void set_tail_aside();
  /// Likewise, with only its entries in `ranges`.
  void set_tail_aside(std::span<const TokenRange> ranges);
  /// Forgets the rounded parts that have no token in `range`.
  void keep_rounded_in(TokenRange range);
  /// Frees its entries.
  void clear() { *this = LayerCache(tail_.heads(), tail_.format(), tail_.device(), *meter_); }

  CachePart& tail() { return tail_; }
  const CachePart& tail() const { return tail_; }
  std::span<const SealedPart> sealed() const { return sealed_; }
  std::span<const CachePart> rounded() const { return rounded_; }
  /// Those of the rounded parts, each once.
  std::vector<std::shared_ptr<const at::Tensor>> calibrations() const;
  /// The sealed parts, the rounded ones, and then the tail.
  std::vector<CachePart*> parts();
  std::vector<const CachePart*> parts() const;
  /// Appends the sealed and the rounded parts that have entries, as attention takes them.
  void add_sealed_rows(std::vector<ops::CachedHeads>& rows) const;
  /// The same for a GPU's decoding steps, made anew only when a part has other planes. So it may still list entries
  /// that drop_sealed_before() has dropped, which the sliding window hides.
  const ops::PartList& sealed_list();

  int64_t entries() const;
  int64_t bytes() const;
  int64_t inherited_bytes() const;
  /// Appends all that a fork would share.
  void add_shared_blocks(std::vector<SharedBlock>& blocks) const;
  /// Of the entries that are not rounded, in the sealed parts with `hold`.
  int64_t exact_bytes(Hold hold) const;
  /// The most that an edit of one part may allocate, with the thawing that it needs.
  int64_t largest_part_bytes() const;
  /// Of the sealed parts that spans of `tokens` in all may come to be joined with.
  int64_t joinable_bytes(int64_t tokens) const;
  /// The tokens that are not in a fixed part.
  int64_t unfixed_tokens() const;

  /// The lowest position that RoPE may have given a key. It is 0 until the keys are renumbered.
  int64_t lowest_rope_position() const { return lowest_rope_position_; }
  void set_lowest_rope_position(int64_t position) { lowest_rope_position_ = position; }

  /// Seals the tail, and starts an empty one.
  void seal(Hold hold);
  /// Seals the tail's tokens from `position` on as an open part. Nothing may be fed until the rest is sealed too.
  void seal_back(int64_t position);
  /// Adds `part`, whose tokens are older than the tail's, as it is.
  void add_sealed(CachePart part, Hold hold);
  /// Raises the hold of every sealed part to at least `hold`.
  void raise_holds(Hold hold);
  /// Copies the parts that are held no more firmly than `firmest` into the tail, with room for `room` more tokens.
  void reopen(Hold firmest, int64_t room);
  /// Drops the sealed and the rounded entries before `position`.
  void drop_sealed_before(int64_t position);

  // Entries that a press writes itself, in replacing.cpp.
  /// Plain copies of the tail's entries in `range`, and of the rounded ones.
  Entries entries_in(TokenRange range);
  /// Throws, and changes nothing, if `replacement` does not fit.
  void replace_tail(const Replacement& replacement);
  /// Likewise, for the rounded parts that end in `range`. It has no exact entries.
  void replace_rounded(TokenRange range, std::span<const RoundedBlock> blocks);

  // Rounding, in rounding.cpp.
  void add_rounded(CachePart part);
  /// Moves the run's entries into rounded parts, apart from fixed ones. It may wait for the device, and does nothing
  /// if they are too few or there is no room.
  void round(const RoundingRun& run);
  const RoundingProgress& progress() const { return progress_; }
  void set_progress(RoundingProgress progress) { progress_ = progress; }
  /// A press says that it will yet evict among this many of the newest tokens. It holds for one step.
  void note_undecided_tokens(int64_t tokens) { undecided_tokens_ = std::max(undecided_tokens_, tokens); }
  int64_t take_undecided_tokens() { return std::exchange(undecided_tokens_, 0); }

  // What a press sees, in thawing.cpp: the open entries, which are the tail's and the rounded ones that it covers.
  /// Whether the tail lacks some of them.
  bool has_frozen_entries() const;
  int64_t open_length(int64_t head);
  /// Packed. Each head ends with the tail's entries, but is otherwise in no order.
  at::Tensor open_column(std::string_view name);
  /// Whether every part with open entries has it.
  bool has_open_column(std::string_view name) const;
  /// Where it lies for the open entries that the tail lacks, if that is so.
  std::vector<ops::ColumnRows> frozen_column(std::string_view name);
  /// The tail, with plain copies of the rounded entries that it covers. Call refreeze() before anything else reads the
  /// layer.
  CachePart& thaw();
  /// Likewise, for one who writes into keys or values.
  CachePart& thaw_to_rewrite();
  /// Takes the copies out of the tail, and does to the rounded parts what was done to them.
  void refreeze();
  /// Turns rounded entries into exact ones for good. `masks` has one for each rounded part: packed, on the CPU.
  void make_exact(std::span<const at::Tensor> masks);

 private:
  void join_small_neighbours();
  CachePart empty_rounded(std::shared_ptr<const at::Tensor> calibration, RowFormat key_format, RowFormat value_format,
                          int64_t first) const;
  void insert_rounded(size_t place, std::span<const RoundedBlock> blocks);
  /// Whether all of the run is to join the last rounded part, and lies where the host can tell without a read.
  bool can_extend_from_tail(const RoundingRun& run) const;
  void extend_from_tail(const RoundingRun& run);
  void drop_empty_rounded();
  bool tail_covers(const CachePart& rounded) const;
  /// Those that are open, but not in the tail.
  ops::Segment covered_rows(CachePart& rounded, int64_t head);

  std::vector<SealedPart> sealed_;
  std::vector<CachePart> rounded_;  ///< Those with one calibration are neighbours.
  CachePart tail_;
  ops::PartList sealed_list_;
  std::vector<std::shared_ptr<const void>> listed_;  ///< The identities of the parts that it was made for
  ByteMeter* meter_;
  int64_t lowest_rope_position_ = 0;
  RoundingProgress progress_;
  int64_t undecided_tokens_ = 0;
  bool is_thawed_ = false;
  bool is_rewritten_ = false;
};

}  // namespace kvpress::detail
