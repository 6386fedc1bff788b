#pragma once

#include <filesystem>
#include <kvpress/core/token.hpp>
#include <map>
#include <optional>
#include <string>

namespace kvpress::detail {

class Gguf;

/// The text of each token that a checkpoint's tokenizer names: "bos_token", "eos_token", "pad_token" and so on.
using SpecialTokens = std::map<std::string, std::string>;

/// From tokenizer_config.json and special_tokens_map.json, of which either may be absent.
SpecialTokens read_special_tokens(const std::filesystem::path& folder);
SpecialTokens read_special_tokens(const Gguf& file);

/// The id of the "eos_token", if there is one and tokenizer.json has it.
std::optional<TokenId> read_end_token(const std::filesystem::path& folder);

}  // namespace kvpress::detail
