#include "server/completion.hpp"

#include <fmt/format.h>

#include "text/unicode.hpp"

namespace kvpress::server {
namespace {

/// A token that is a part of a character is spelt as OpenAI does, so that no two look alike.
std::string token_text(std::string_view bytes) {
  if (detail::find_invalid_utf8(bytes) == std::string::npos) return std::string(bytes);
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

OrderedJson chat_entry(const Tokenizer& tokenizer, const ScoredToken& token) {
  const std::string_view bytes = tokenizer.bytes_of(token.id);
  return {{"token", token_text(bytes)},
          {"logprob", token.logprob},
          {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
}

}  // namespace

OrderedJson chat_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> tokens) {
  OrderedJson content = OrderedJson::array();
  for (const ScoredToken& token : tokens) {
    OrderedJson& likeliest = content.emplace_back(chat_entry(tokenizer, token))["top_logprobs"] = OrderedJson::array();
    for (const ScoredToken& other : token.likeliest) likeliest.push_back(chat_entry(tokenizer, other));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

OrderedJson completion_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> tokens, int64_t& text_offset) {
  OrderedJson lists;
  for (const char* const name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
    lists[name] = OrderedJson::array();
  for (const ScoredToken& token : tokens) {
    const std::string_view bytes = tokenizer.bytes_of(token.id);
    OrderedJson likeliest;
    for (const ScoredToken& other : token.likeliest)
      likeliest.emplace(token_text(tokenizer.bytes_of(other.id)), other.logprob);
    if (!std::isnan(token.logprob)) likeliest.emplace(token_text(bytes), token.logprob);
    lists["tokens"].push_back(token_text(bytes));
    lists["token_logprobs"].push_back(token.logprob);
    lists["top_logprobs"].push_back(std::move(likeliest));
    lists["text_offset"].push_back(std::max<int64_t>(0, text_offset));
    text_offset += detail::count_characters(bytes);
  }
  return lists;
}

}  // namespace kvpress::server
