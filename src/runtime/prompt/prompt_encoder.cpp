#include "prompt/prompt_encoder.hpp"

#include "core/fail.hpp"
#include "text/reply_splitter.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// protect() puts this noncharacter (U+FDD0) into each control token, where it passes through any template, and
/// encode() ends a token there. Two of them stand for one that the user wrote.
constexpr std::string_view token_break = "\xEF\xB7\x90";

void append(std::vector<TokenId>& tokens, const std::vector<TokenId>& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

}  // namespace

PromptEncoder::PromptEncoder(const Pipeline& pipeline, bool uses_template)
    : pipeline_(pipeline), as_text_(pipeline.prompt_options().control_tokens_as_text) {
  if (!uses_template) return;
  const std::string_view markup = pipeline.chat().markup();
  for (const Tokenizer::AddedToken& token : pipeline.tokenizer().added_tokens_in(markup)) {
    // White space and single characters have no other way to be written.
    if (count_characters(trim(markup.substr(token.offset, token.size))) > 1) template_tokens_.push_back(token.id);
  }
  std::ranges::sort(template_tokens_);
}

/// Some tokenizers do not mark the tokens of turns, calls and results as special, so those of the template count too.
std::vector<Tokenizer::AddedToken> PromptEncoder::control_tokens_in(std::string_view text, Turn turn) const {
  const Tokenizer& tokenizer = pipeline_.tokenizer();
  std::vector<Tokenizer::AddedToken> tokens = tokenizer.added_tokens_in(text);
  std::erase_if(tokens, [&](const Tokenizer::AddedToken& token) {
    const std::string_view spelling = trim(tokenizer.bytes_of(token.id));
    if (turn == Turn::assistant && std::ranges::count(reply_tags, spelling) > 0) return true;
    // A model may know the tags of calls and results though its template writes none, as SmolLM3's does not.
    if (contains(spelling, "tool_call>") || contains(spelling, "tool_response>")) return false;
    return !tokenizer.is_special(token.id) && !std::ranges::binary_search(template_tokens_, token.id);
  });
  return tokens;
}

std::string PromptEncoder::protect(std::string_view text, Turn turn) const {
  if (!as_text_) return std::string(text);
  if (const size_t at = find_invalid_utf8(text); at != text.npos) fail("the text is not valid UTF-8 at byte {}", at);
  const std::string doubled = replace_all(text, token_break, fmt::format("{0}{0}", token_break));
  std::string result;
  size_t copied = 0;
  for (const Tokenizer::AddedToken& token : control_tokens_in(doubled, turn)) {
    const size_t first_size = first_character(std::string_view(doubled).substr(token.offset)).size;
    if (first_size == token.size)
      fail(
          "the control token {:?} is one character, so it cannot be kept as text; --allow-control-tokens reads it as "
          "that token",
          doubled.substr(token.offset, token.size));
    if (token.offset < copied) continue;  // Another token starts here too.
    result.append(doubled, copied, token.offset + first_size - copied).append(token_break);
    copied = token.offset + first_size;
  }
  return result.append(doubled, copied);
}

std::vector<std::string> PromptEncoder::protect_parts(std::span<const std::string> parts, Turn turn) const {
  std::vector<std::string> each;
  for (const std::string& part : parts) each.push_back(protect(part, turn));
  if (!as_text_ || parts.size() < 2) return each;
  for (const bool template_trims : {false, true}) {
    std::string joined;
    std::vector<size_t> ends;
    for (const std::string& part : each) ends.push_back(joined.append(template_trims ? trim(part) : part).size());
    size_t first_unbroken = 0;
    for (const Tokenizer::AddedToken& token : control_tokens_in(joined, turn)) {
      const size_t index = std::ranges::upper_bound(ends, token.offset) - ends.begin();
      if (index < first_unbroken) continue;
      each[index].insert(trim_right(each[index]).size(), token_break);
      first_unbroken = index + 1;
    }
  }
  return each;
}

std::vector<TokenId> PromptEncoder::encode(std::string_view prompt, bool continues) const {
  const Tokenizer& tokenizer = pipeline_.tokenizer();
  std::vector<TokenId> tokens;
  std::string piece;
  const auto end_piece = [&] {
    append(tokens, continues ? tokenizer.encode_continuation(piece) : tokenizer.encode(piece));
    piece.clear();
    continues = true;
  };
  for (size_t at = 0; as_text_ && (at = prompt.find(token_break)) != prompt.npos;) {
    piece += prompt.substr(0, at);
    prompt.remove_prefix(at + token_break.size());
    if (prompt.starts_with(token_break)) {
      piece += token_break;
      prompt.remove_prefix(token_break.size());
    } else {
      end_piece();
    }
  }
  piece += prompt;
  end_piece();
  return tokens;
}

void check_text_size(const Pipeline& pipeline, size_t bytes, int64_t most_tokens) {
  // No vocabulary has tokens this long, and tokenizing gigabytes only to refuse them would take minutes.
  if (static_cast<int64_t>(bytes / 1024) <= most_tokens) return;
  fail("the context of {} MiB is far beyond the model's maximum length of {} tokens", bytes >> 20,
       pipeline.model().info()->max_positions);
}

void warn_without_template(const Pipeline& pipeline, Session& session) {
  if (pipeline.chat().exists()) return;
  session.warn(
      "the model has no chat template, so it gets the bare text; if it is a chat model, give it one with "
      "--chat-template");
}

}  // namespace kvpress::detail
