#pragma once

#include "auto/allotment.hpp"

namespace kvpress::fitting {

/// Entries to be fitted together, and what is known of the questions that they will meet.
struct Chunk {
  TokenRange range;
  std::vector<TokenId> text;  ///< What the probes repeat
  /// About the size that it will be given, which says how much effort pays. None if any may be tried.
  std::optional<int64_t> bytes;
};

/// What one pass of probes tells about a chunk: enough to compress it to any size without another.
class ChunkStudy {
 public:
  /// `held_bytes` are the working memory that the press has besides.
  ChunkStudy(Runner& runner, const Chunk& chunk, int64_t held_bytes);

  TokenRange range() const { return range_; }
  /// Its working memory between calls.
  int64_t bytes() const;
  /// The mean, over the chunk's tokens and heads, of the scores of the entries that `bytes` have no room for.
  double unmet_score(int64_t bytes) const;
  /// Adds to each layer's `replacements` what stays of the chunk in `bytes`. A short one may take more.
  void compress(int64_t bytes, std::span<Replacement> replacements, int64_t held_bytes) const;

 private:
  int64_t sinks() const { return range_.first == 0 ? 1 : 0; }
  /// Of `bytes`, those that are left for rounded entries.
  int64_t entry_bytes_in(int64_t bytes) const;
  /// Returns the scores of the layer's entries.
  at::Tensor study(const HeadStack& stack, int64_t index, const Layer& layer, ProbeQueries probes) const;
  std::vector<Entries> copies_of(std::span<const Allotment> allotments) const;
  /// Calls `work` with each batch of the heads of `entries`, their target and their padded entries.
  void for_each_batch(const HeadStack& stack, const Entries& entries,
                      const std::function<void(const HeadBatch&, const AttentionTarget&, PaddedEntries)>& work) const;
  /// Fits and refines `entries` in place, and returns their new scores.
  at::Tensor improve(const HeadStack& stack, Entries& entries) const;

  Runner* runner_;
  TokenRange range_;
  std::vector<HeadStack> stacks_;
  std::vector<at::Tensor> scores_;  ///< For each stack, as allot() takes them
};

/// Of one token's keys and values in the model's type, in the layers that are pressed.
int64_t uncompressed_token_bytes(Runner& runner);
/// What ChunkStudy::compress() takes in any case, beside any sinks.
int64_t least_bytes_of_a_chunk(Runner& runner);
/// What a study of `range` and its compression to `bytes` can make do with.
int64_t least_working_bytes(Runner& runner, TokenRange range, int64_t bytes);
/// With no entries yet.
std::vector<Replacement> empty_replacements(Runner& runner);
/// What the cache will hold for them.
int64_t bytes_of(Runner& runner, std::span<const Replacement> replacements);

}  // namespace kvpress::fitting
