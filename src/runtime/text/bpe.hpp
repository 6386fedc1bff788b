#pragma once

#include <kvpress/core/token.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/json.hpp"

namespace kvpress::detail {

constexpr TokenId max_token_id = (1 << 22) - 1;

/// The "model" of a tokenizer.json: a vocabulary and ranked merges. SentencePiece has "scores" in place of merges.
class Bpe {
 public:
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Vocabulary = std::unordered_map<std::string, TokenId, TextHash, std::equal_to<>>;

  explicit Bpe(const Field& model);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  std::optional<TokenId> find(std::string_view token) const;

  /// Appends the tokens of `word`, in O(n log n): with some tokenizers a whole document is one word.
  void encode(std::string_view word, std::vector<TokenId>& tokens) const;
  /// Of the merges with their ranks, and of whether a known word skips them.
  uint64_t merges_digest() const;

 private:
  struct Merge {
    int32_t rank;
    TokenId result;
  };

  void read_merges(const Field& merges);
  void merge_by_scores(const Field& scores);
  std::vector<TokenId> characters(std::string_view word) const;
  const Merge* find_merge(TokenId left, TokenId right) const;

  Vocabulary vocabulary_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::optional<TokenId> unknown_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool ignore_merges_;
};

}  // namespace kvpress::detail
