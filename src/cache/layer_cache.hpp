#pragma once

#include "cache/cache_part.hpp"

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

/// One sequence's entries in one layer: sealed parts, which its forks share, and a tail of its own, which takes new
/// tokens and is all that a press sees.
///
/// The parts that are not fixed are in the order of their tokens, and the tail follows them. Fixed ones may lie
/// anywhere between those tokens.
class LayerCache {
 public:
  LayerCache(int64_t heads, RowFormat format, at::Device device, ByteMeter& meter);
  /// Becomes a fork of `source`.
  void share(const LayerCache& source);

  CachePart& tail() { return tail_; }
  const CachePart& tail() const { return tail_; }
  std::span<const SealedPart> sealed() const { return sealed_; }
  /// The sealed parts, and then the tail.
  std::vector<CachePart*> parts();
  std::vector<const CachePart*> parts() const;

  int64_t entries() const;
  int64_t bytes() const;
  int64_t inherited_bytes() const;
  int64_t largest_part_bytes() const;
  /// Of the sealed parts that spans of `tokens` in all may come to be joined with.
  int64_t joinable_bytes(int64_t tokens) const;
  /// The tokens that are not in a fixed part.
  int64_t unfixed_tokens() const;

  /// The lowest position that RoPE may have given a key. It is 0 until the keys are renumbered.
  int64_t lowest_rope_position() const { return lowest_rope_position_; }
  void set_lowest_rope_position(int64_t position) { lowest_rope_position_ = position; }

  /// Seals the tail, and starts an empty one of `next_format`.
  void seal(Hold hold, RowFormat next_format);
  /// Adds `part`, whose tokens are older than the tail's, as it is.
  void add_sealed(CachePart part, Hold hold);
  /// Raises the hold of every sealed part to at least `hold`.
  void raise_holds(Hold hold);
  /// Copies the parts that are held no more firmly than `firmest` into the tail, with room for `room` more tokens.
  void reopen(Hold firmest, int64_t room);
  /// Drops the sealed entries before `position`.
  void drop_sealed_before(int64_t position);

 private:
  void join_small_neighbours();

  std::vector<SealedPart> sealed_;
  CachePart tail_;
  ByteMeter* meter_;
  int64_t lowest_rope_position_ = 0;
};

}  // namespace kvpress::detail
