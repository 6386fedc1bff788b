#include "formats/gguf_tokens.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

namespace kvpress::detail {
namespace {

struct TokenRole {
  std::string_view name;
  bool is_end;
  std::vector<std::string_view> spellings;  ///< For a file that does not give its id
};

std::vector<TokenRole> token_roles() {
  return {{"bos", false, {}},
          {"eos", true, {}},
          {"eot", true, {}},
          {"eom", true, {}},
          {"fim_pad", true, {"<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]"}},
          {"fim_rep", true, {"<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"}},
          {"fim_sep", true, {"<|file_sep|>"}},
          {"fim_pre", false, {"<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"}},
          {"fim_suf", false, {"<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"}},
          {"fim_mid", false, {"<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"}}};
}

/// These end a generation whichever ids the file gives.
constexpr std::array end_spellings{"<|eot_id|>",
                                   "<|eom_id|>",
                                   "<|im_end|>",
                                   "<end_of_turn>",
                                   "<eos>",
                                   "<|endoftext|>",
                                   "<|end_of_text|>",
                                   "<|eot|>",
                                   "<EOT>",
                                   "_<EOT>",
                                   "[EOT]",
                                   "[EOS]",
                                   "<end_of_utterance>",
                                   "<｜end▁of▁sentence｜>",
                                   "<|return|>",
                                   "<|call|>",
                                   "<|calls|>",
                                   "<|flush|>",
                                   "<turn|>",
                                   "<|tool_response>",
                                   "[e~[",
                                   "<|ifm|im_end|>"};

const Json& value_or_null(const Field& field) {
  static const Json null;
  return field ? field.json() : null;
}

}  // namespace

GgufTokens::GgufTokens(const Gguf& file)
    : file_(file),
      tokens_(value_or_null(file["tokenizer.ggml.tokens"])),
      kinds_(value_or_null(file["tokenizer.ggml.token_type"])) {
  if (!tokens_.is_null() && !(tokens_.is_array() && std::ranges::all_of(tokens_, &Json::is_string)))
    file["tokenizer.ggml.tokens"].refuse("must be a list of strings");
  if (!kinds_.is_null() && !(kinds_.is_array() && kinds_.size() == tokens_.size()))
    file["tokenizer.ggml.token_type"].refuse("must have an item for each token");
  std::unordered_map<std::string_view, TokenId> ids;
  for (TokenId id = 0; const Json& token : tokens_) ids[token.get_ref<const std::string&>()] = id++;
  const auto spelled = [&](std::string_view text) {
    return ids.contains(text) ? std::optional(ids.at(text)) : std::nullopt;
  };

  for (const TokenRole& role : token_roles()) {
    const std::optional<TokenId> named = id_of(role.name);
    add(named, role.is_end);
    if (named) continue;
    for (const std::string_view text : role.spellings) add(spelled(text), role.is_end);
  }
  for (const char* const text : end_spellings) add(spelled(text), /*is_end=*/true);
  // In OpenAI's Harmony format and its like, a reply has several messages, and each closes with <|end|>.
  const bool has_calls = spelled("<|call|>") || spelled("<|calls|>");
  if (!has_calls || !(spelled("<|return|>") || spelled("<|flush|>"))) add(spelled("<|end|>"), /*is_end=*/true);
  // To Gemma and Qwen, which end their texts otherwise, </s> is an HTML tag.
  if (const std::optional<TokenId> tag = spelled("</s>");
      tag && (stated_kind(*tag) == TokenKind::control || !(spelled("<eos>") || spelled("<|endoftext|>")))) {
    add(tag, /*is_end=*/true);
  }
}

void GgufTokens::add(std::optional<TokenId> token, bool is_end) {
  if (!token) return;
  controls_.insert(*token);
  if (is_end && std::ranges::count(ends_, *token) == 0) ends_.push_back(*token);
}

std::optional<TokenId> GgufTokens::id_of(std::string_view role) const {
  // Without a list of tokens, the model can still be run on ids.
  const double size = tokens_.is_null() ? std::numeric_limits<TokenId>::max() : static_cast<double>(tokens_.size());
  const Field stated = file_[fmt::format("tokenizer.ggml.{}_token_id", role)];
  if (stated && stated.number() >= 0 && stated.number() < size) return static_cast<TokenId>(stated.integer(0));
  constexpr std::array<std::string_view, 3> sentencepiece_order{"unknown", "bos", "eos"};
  const auto* const usual = std::ranges::find(sentencepiece_order, role);
  if (file_["tokenizer.ggml.model"].text_or("") != "llama" || usual == sentencepiece_order.end() || size < 3)
    return std::nullopt;
  return static_cast<TokenId>(usual - sentencepiece_order.begin());
}

bool GgufTokens::adds_bos() const {
  constexpr std::array rules_with_bos{"llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "pixtral"};
  const bool is_usual = file_["tokenizer.ggml.model"].text_or("") == "llama" ||
                        std::ranges::count(rules_with_bos, file_["tokenizer.ggml.pre"].text_or("")) > 0;
  return file_["tokenizer.ggml.add_bos_token"].flag_or(is_usual) && id_of("bos");
}

TokenKind GgufTokens::stated_kind(TokenId token) const {
  if (kinds_.is_null()) return TokenKind::normal;
  for (const TokenKind kind : {TokenKind::unknown, TokenKind::control, TokenKind::user_defined, TokenKind::unused}) {
    if (kinds_[token] == static_cast<int>(kind)) return kind;
  }
  return TokenKind::normal;
}

TokenKind GgufTokens::kind_of(TokenId token) const {
  const TokenKind stated = stated_kind(token);
  return stated != TokenKind::unknown && controls_.contains(token) ? TokenKind::control : stated;
}

}  // namespace kvpress::detail
