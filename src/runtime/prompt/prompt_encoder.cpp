#include "prompt/prompt_encoder.hpp"

#include "core/fail.hpp"
#include "press/traits.hpp"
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

PromptEncoder& PromptEncoder::with_system(std::string_view system) {
  system_ = protect(system);
  return *this;
}

PromptFrame PromptEncoder::frame(std::string_view document, bool enable_thinking) const {
  return pipeline_.chat().frame(protect(document), {.enable_thinking = enable_thinking}, system_);
}

std::vector<TokenId> PromptEncoder::context(std::string_view document, bool enable_thinking) const {
  const std::string text = frame(document, enable_thinking).context;
  return encode(document.empty() ? without_last_spaces(text) : text);
}

int64_t PromptEncoder::opening_length(bool enable_thinking) const {
  // A template may trim the message, which would take the opening's last space with an empty one.
  const std::string with_letter = frame("x", enable_thinking).context;
  return std::ssize(encode(with_letter.substr(0, with_letter.rfind('x'))));
}

std::vector<ContextSpan> PromptEncoder::opening_spans(std::span<const Document> documents,
                                                      const CompressOptions& options) const {
  while (!documents.empty() && documents.front().text.empty()) documents = documents.subspan(1);
  const Document none;
  const Document& first = documents.empty() ? none : documents.front();
  const std::vector<TokenId> tokens = context(first.text, options.enable_thinking);

  std::vector<ContextSpan> spans;
  if (!system_.empty() && options.protect_system) {
    const std::vector<TokenId> opening = context("", options.enable_thinking);
    const auto document_start = std::ranges::mismatch(tokens, opening).in1;
    spans.push_back({.tokens = {tokens.begin(), document_start}, .protect = true});
    if (document_start != tokens.end()) spans.push_back({{document_start, tokens.end()}, first.protect});
  } else {
    spans.push_back({tokens, first.protect, opening_length(options.enable_thinking)});
  }
  if (documents.empty()) return spans;
  for (const Document& document : documents.subspan(1)) {
    if (!document.text.empty()) spans.push_back({encode_continuation(protect(document.text)), document.protect});
  }
  return spans;
}

std::vector<ContextSpan> PromptEncoder::further_spans(int64_t context_tokens, std::span<const Document> documents,
                                                      bool enable_thinking) const {
  std::vector<ContextSpan> spans;
  for (const Document& document : documents) {
    if (document.text.empty()) continue;
    spans.push_back({after_context(context_tokens, protect(document.text), enable_thinking), document.protect});
    context_tokens += std::ssize(spans.back().tokens);
  }
  return spans;
}

std::vector<TokenId> PromptEncoder::after_context(int64_t context_tokens, const std::string& text,
                                                  bool enable_thinking) const {
  const std::string with_spaces = frame("", enable_thinking).context;
  const std::string_view opening = without_last_spaces(with_spaces);
  const std::vector<TokenId> opening_tokens = encode(opening);
  if (std::ssize(opening_tokens) != context_tokens) return encode_continuation(text);
  // Without a document the text follows the template, whose last token may call for a space or swallow one.
  const std::vector<TokenId> whole = encode(with_spaces + text);
  const auto [in_opening, in_whole] = std::ranges::mismatch(opening_tokens, whole);
  if (in_opening == opening_tokens.end()) return {in_whole, whole.end()};
  return encode_continuation(with_spaces.substr(opening.size()) + text);
}

PromptEncoder::Question PromptEncoder::question(int64_t context_tokens, std::string_view text,
                                                std::string_view answer_prefix, bool enable_thinking) const {
  const std::string closing = frame("", enable_thinking).after_question + protect(answer_prefix, Turn::assistant);
  return {after_context(context_tokens, protect(text) + closing, enable_thinking),
          std::ssize(encode_continuation(closing))};
}

ReplyForm PromptEncoder::reply_after(std::span<const TokenId> question, int64_t closing_tokens) const {
  const std::string closing = pipeline_.tokenizer().decode(
      question.last(std::min(closing_tokens, std::ssize(question))), /*keep_special=*/true);
  return {.starts_as_thinking = thinking_after(closing) == PromptThinking::opened};
}

void PromptEncoder::check_size(size_t bytes, int64_t most_tokens) const {
  // No vocabulary has tokens this long, and tokenizing gigabytes only to refuse them would take minutes.
  if (static_cast<int64_t>(bytes / 1024) <= most_tokens) return;
  fail("the context of {} MiB is far beyond the model's maximum length of {} tokens", bytes >> 20,
       pipeline_.model().info()->max_positions);
}

void PromptEncoder::check_fit(std::string_view what, int64_t context_tokens, std::string_view text,
                              std::string_view answer_prefix, bool enable_thinking) const {
  const int64_t total =
      context_tokens + std::ssize(question(context_tokens, text, answer_prefix, enable_thinking).tokens);
  const int64_t limit = pipeline_.model().info()->max_positions;
  if (total > limit)
    fail("{}: the whole prompt has {} tokens, but the model's maximum length is {}", what, total, limit);
}

int64_t PromptEncoder::check_questions(const std::optional<Context>& earlier, std::span<const Document> documents,
                                       const AnyPress& press, const CompressOptions& options,
                                       std::span<const std::string> questions, std::string_view answer_prefix) {
  with_system(earlier ? earlier->system : options.system);
  const bool enable_thinking = earlier ? earlier->enable_thinking : options.enable_thinking;
  // Then no length is known to be too much before the press has acted.
  const bool gains_room = traits_of(earlier ? earlier->session.press() : press).schedule.closes_gaps;
  for (const Document& document : documents)
    check_size(document.text.size(), gains_room ? most_renumbered_tokens : pipeline_.model().info()->max_positions);
  int64_t tokens = earlier ? earlier->session.tokens_seen() : 0;
  for (const ContextSpan& span :
       earlier ? further_spans(tokens, documents, enable_thinking) : opening_spans(documents, options))
    tokens += std::ssize(span.tokens);
  int64_t longest = 0;
  for (size_t i = 0; i < questions.size(); ++i) {
    if (!gains_room) check_fit(fmt::format("question {}", i + 1), tokens, questions[i], answer_prefix, enable_thinking);
    longest = std::max(longest, std::ssize(question(tokens, questions[i], answer_prefix, enable_thinking).tokens));
  }
  return longest;
}

void warn_without_template(const Pipeline& pipeline, Session& session) {
  if (pipeline.chat().exists()) return;
  session.warn(
      "the model has no chat template, so it gets the bare text; if it is a chat model, give it one with "
      "--chat-template");
}

}  // namespace kvpress::detail
