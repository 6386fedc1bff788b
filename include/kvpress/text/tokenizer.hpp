#pragma once

#include <filesystem>
#include <kvpress/core/token.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvpress {

/// A BPE tokenizer. Immutable, cheap to copy and safe to share between threads.
class Tokenizer {
 public:
  /// From a Hugging Face tokenizer.json, with the tokens that the files beside it add, or from a GGUF file.
  static Tokenizer load(const std::filesystem::path& file);

  /// Adds no special token of its own, but recognises those written in `text`, which must be valid UTF-8.
  std::vector<TokenId> encode(std::string_view text) const;
  /// The same for text that follows other text. A SentencePiece-style tokenizer puts a space before a text's start,
  /// and this leaves it out.
  std::vector<TokenId> encode_continuation(std::string_view text) const;

  /// A place where a text spells one of the tokens that were added to the vocabulary, such as `<|im_end|>`.
  struct AddedToken {
    size_t offset = 0;
    size_t size = 0;
    TokenId id = 0;
  };
  /// In order, also those that the text spells only once it is normalized. They may overlap.
  std::vector<AddedToken> added_tokens_in(std::string_view text) const;

  /// Bytes that are part of no whole character decode to U+FFFD, and ids beyond the vocabulary to nothing, as do
  /// special tokens unless kept.
  std::string decode(std::span<const TokenId> tokens, bool keep_special = false) const;

  /// What one token stands for, even if it is special or no whole character. Empty beyond the vocabulary.
  std::string_view bytes_of(TokenId token) const;
  /// Whether decode() leaves it out.
  bool is_special(TokenId token) const;
  /// Those that transformers puts before a text that has no chat template around it, such as a BOS token.
  std::span<const TokenId> leading_tokens() const;

  /// The id of the token that is spelled exactly so in tokenizer.json.
  std::optional<TokenId> find(std::string_view token) const;

  /// One more than the highest id.
  int64_t size() const;

  /// Of its tokens, its merges and how it cuts a sample text, and so the same however the file is written.
  uint64_t digest() const;

 private:
  friend class TextStream;
  struct Parts;
  explicit Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

/// Decodes one token at a time, in constant time each. The pieces together equal Tokenizer::decode of all the tokens,
/// and none ends inside a character.
class TextStream {
 public:
  explicit TextStream(Tokenizer tokenizer, bool keep_special = false)
      : tokenizer_(std::move(tokenizer)), keep_special_(keep_special) {}

  /// For tokens that follow other text. A SentencePiece-style tokenizer drops a text's first space, and this keeps it.
  void continue_text() { started_ = true; }

  /// The text that `token` completes, which may be empty.
  std::string push(TokenId token);
  /// What is still held back.
  std::string finish();

 private:
  std::string release(bool more_may_come);

  Tokenizer tokenizer_;
  bool keep_special_;
  bool started_ = false;
  std::string held_;  ///< The start of an unfinished character
};

}  // namespace kvpress
