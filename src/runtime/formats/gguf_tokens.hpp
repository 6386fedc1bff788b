#pragma once

#include <kvpress/core/token.hpp>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "formats/gguf.hpp"

namespace kvpress::detail {

/// The numbers of tokenizer.ggml.token_type that matter here.
enum class TokenKind { normal = 1, unknown = 2, control = 3, user_defined = 4, unused = 5 };

/// The tokens of a GGUF file that have a role. Files name only some, and often give them the wrong type, so llama.cpp
/// also knows them by their spelling, and its users' files rely on that.
class GgufTokens {
 public:
  /// `file` must outlive this.
  explicit GgufTokens(const Gguf& file);

  /// By its name in the metadata: "bos", "padding" and so on. An id outside the vocabulary counts as absent.
  std::optional<TokenId> id_of(std::string_view role) const;
  /// Whether a text starts with the "bos" token.
  bool adds_bos() const;
  /// Those that end a generation.
  const std::vector<TokenId>& ends() const { return ends_; }
  /// A token with a role is a control token, whatever type the file gives it.
  TokenKind kind_of(TokenId token) const;

 private:
  TokenKind stated_kind(TokenId token) const;
  void add(std::optional<TokenId> token, bool is_end);

  const Gguf& file_;
  const Json& tokens_;
  const Json& kinds_;
  std::vector<TokenId> ends_;
  std::set<TokenId> controls_;
};

}  // namespace kvpress::detail
