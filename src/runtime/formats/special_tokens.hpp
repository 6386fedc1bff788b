#pragma once

#include <filesystem>
#include <kvpress/core/token.hpp>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/json.hpp"

namespace kvpress::detail {

class Gguf;

/// The text of each token that a checkpoint's tokenizer names: "bos_token", "eos_token", "pad_token" and so on.
using SpecialTokens = std::map<std::string, std::string>;

/// From tokenizer_config.json and special_tokens_map.json, of which either may be absent.
SpecialTokens read_special_tokens(const std::filesystem::path& folder);
SpecialTokens read_special_tokens(const Gguf& file);

/// An empty object if there is no such file.
Json read_optional(const std::filesystem::path& file);

/// A token that a file beside tokenizer.json adds to the vocabulary, or says more about.
struct ListedToken {
  TokenId id = 0;
  std::string content;
  Json flags;  ///< As tokenizer.json has them, or null if the file gives none
};

/// By rising id, from added_tokens_decoder in tokenizer_config.json, else from added_tokens.json.
std::vector<ListedToken> read_listed_tokens(const std::filesystem::path& folder);

/// The id of the "eos_token", if there is one and the tokenizer's files give it one.
std::optional<TokenId> read_end_token(const std::filesystem::path& folder);

}  // namespace kvpress::detail
