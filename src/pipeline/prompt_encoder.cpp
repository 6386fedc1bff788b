#include "pipeline/prompt_encoder.hpp"

#include "core/fail.hpp"
#include "text/thinking.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// protect() puts this noncharacter (U+FDD0) into each control token, where it passes through any template, and
/// encode() ends a token there. Two of them stand for one that the user wrote.
constexpr std::string_view token_break = "\xEF\xB7\x90";

void append(std::vector<TokenId>& tokens, const std::vector<TokenId>& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

/// A space belongs to the word after it, so without a document it waits for the question.
std::string_view without_last_spaces(std::string_view opening) {
  return opening.substr(0, opening.find_last_not_of(' ') + 1);
}

}  // namespace

PromptEncoder::PromptEncoder(const Pipeline& pipeline, bool uses_template)
    : pipeline_(pipeline), as_text_(pipeline.prompt_options().control_tokens_as_text) {
  if (!uses_template) return;
  for (const bool enable_thinking : {false, true}) {
    const PromptFrame frame = pipeline.chat().frame("", {.enable_thinking = enable_thinking});
    template_text_ += frame.context + frame.after_question;
  }
}

/// Some tokenizers do not mark the tokens that open a turn as special, so those that the template uses count too.
std::vector<Tokenizer::AddedToken> PromptEncoder::control_tokens_in(std::string_view text, Turn turn) const {
  std::vector<Tokenizer::AddedToken> tokens = pipeline_.tokenizer().added_tokens_in(text);
  std::erase_if(tokens, [&](const Tokenizer::AddedToken& token) {
    const std::string_view spelling = text.substr(token.offset, token.size);
    if (turn == Turn::assistant && (spelling == think_open || spelling == think_close)) return true;
    return !token.special && (trim(spelling).empty() || template_text_.find(spelling) == std::string::npos);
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
      fail("the control token {:?} is one character, so it cannot be kept as text",
           doubled.substr(token.offset, token.size));
    result.append(doubled, copied, token.offset + first_size - copied).append(token_break);
    copied = token.offset + first_size;
  }
  return result.append(doubled, copied);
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

std::vector<TokenId> PromptEncoder::context(std::string_view document, bool enable_thinking) const {
  const std::string text = pipeline_.chat().frame(protect(document), {.enable_thinking = enable_thinking}).context;
  return encode(document.empty() ? without_last_spaces(text) : text);
}

PromptEncoder::Question PromptEncoder::question(int64_t context_tokens, std::string_view text,
                                                std::string_view answer_prefix, bool enable_thinking) const {
  const PromptFrame frame = pipeline_.chat().frame("", {.enable_thinking = enable_thinking});
  const std::string closing = frame.after_question + protect(answer_prefix, Turn::assistant);
  const std::string rest = protect(text) + closing;
  Question question{encode_continuation(rest), std::ssize(encode_continuation(closing))};

  // Without a document the question follows the template, whose last token may call for a space or swallow one.
  const std::string_view opening = without_last_spaces(frame.context);
  const std::vector<TokenId> opening_tokens = encode(opening);
  if (std::ssize(opening_tokens) != context_tokens) return question;
  const std::vector<TokenId> whole = encode(frame.context + rest);
  const auto [in_opening, in_whole] = std::ranges::mismatch(opening_tokens, whole);
  if (in_opening == opening_tokens.end()) {
    question.tokens.assign(in_whole, whole.end());
  } else {
    question.tokens = encode_continuation(frame.context.substr(opening.size()) + rest);
  }
  return question;
}

std::vector<TokenId> PromptEncoder::chat(std::vector<Message> messages, const ChatOptions& options,
                                         std::string_view answer_prefix) const {
  for (Message& message : messages)
    message.content = protect(message.content, message.role == "assistant" ? Turn::assistant : Turn::user);
  return encode(pipeline_.chat().render(messages, options) + protect(answer_prefix, Turn::assistant));
}

void PromptEncoder::check_fit(std::string_view what, int64_t context_tokens, std::string_view text,
                              std::string_view answer_prefix, bool enable_thinking) const {
  const int64_t total =
      context_tokens + std::ssize(question(context_tokens, text, answer_prefix, enable_thinking).tokens);
  const int64_t limit = pipeline_.model().info()->max_positions;
  if (total > limit)
    fail("{}: the whole prompt has {} tokens, but the model's maximum length is {}", what, total, limit);
}

void PromptEncoder::warn_of(std::string_view text, Session& session, Turn turn) const {
  if (!pipeline_.chat().exists()) {
    session.warn(
        "the model has no chat template, so it gets the bare text; if it is a chat model, give it one with "
        "--chat-template");
  }
  if (const std::string warning = control_token_warning(text, turn); !warning.empty()) session.warn(warning);
}

std::string PromptEncoder::control_token_warning(std::string_view text, Turn turn) const {
  if (as_text_) return "";
  const std::vector<Tokenizer::AddedToken> found = control_tokens_in(text, turn);
  if (found.empty()) return "";
  return fmt::format(
      "the text spells the control token {:?}, which may end the turn; --control-tokens-as-text keeps it as text",
      text.substr(found[0].offset, found[0].size));
}

}  // namespace kvpress::detail
