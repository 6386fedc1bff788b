#include "prompt/document_prompt.hpp"

#include "core/fail.hpp"
#include "engine/context_spans.hpp"
#include "press/traits.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {

DocumentPrompt::DocumentPrompt(const Pipeline& pipeline, bool enable_thinking, std::string_view system)
    : pipeline_(pipeline), encoder_(pipeline), enable_thinking_(enable_thinking), system_(encoder_.protect(system)) {}

PromptFrame DocumentPrompt::frame(std::string_view document) const {
  return pipeline_.chat().frame(encoder_.protect(document), {.enable_thinking = enable_thinking_}, system_);
}

std::vector<TokenId> DocumentPrompt::context(std::string_view document) const {
  const std::string text = frame(document).context;
  return encoder_.encode(document.empty() ? without_last_spaces(text) : text);
}

int64_t DocumentPrompt::opening_length() const {
  // A template may trim the message, which would take the opening's last space with an empty one.
  const std::string with_letter = frame("x").context;
  return std::ssize(encoder_.encode(with_letter.substr(0, with_letter.rfind('x'))));
}

std::vector<ContextSpan> DocumentPrompt::opening_spans(std::span<const Document> documents, bool protect_system) const {
  while (!documents.empty() && documents.front().text.empty()) documents = documents.subspan(1);
  const Document none;
  const Document& first = documents.empty() ? none : documents.front();
  const std::vector<TokenId> tokens = context(first.text);

  std::vector<ContextSpan> spans;
  if (!system_.empty() && protect_system) {
    const std::vector<TokenId> opening = context("");
    const auto document_start = std::ranges::mismatch(tokens, opening).in1;
    spans.push_back({.tokens = {tokens.begin(), document_start}, .protect = true});
    if (document_start != tokens.end()) spans.push_back({{document_start, tokens.end()}, first.protect});
  } else {
    spans.push_back({tokens, first.protect, opening_length()});
  }
  if (documents.empty()) return spans;
  for (const auto& [text, protect] : documents.subspan(1)) {
    if (!text.empty()) spans.push_back({encoder_.encode_continuation(encoder_.protect(text)), protect});
  }
  return spans;
}

std::vector<ContextSpan> DocumentPrompt::further_spans(int64_t context_tokens,
                                                       std::span<const Document> documents) const {
  std::vector<ContextSpan> spans;
  for (const auto& [text, protect] : documents) {
    if (text.empty()) continue;
    spans.push_back({after_context(context_tokens, encoder_.protect(text)), protect});
    context_tokens += std::ssize(spans.back().tokens);
  }
  return spans;
}

std::vector<TokenId> DocumentPrompt::after_context(int64_t context_tokens, const std::string& text) const {
  const std::string with_spaces = frame("").context;
  const std::string_view opening = without_last_spaces(with_spaces);
  const std::vector<TokenId> opening_tokens = encoder_.encode(opening);
  if (std::ssize(opening_tokens) != context_tokens) return encoder_.encode_continuation(text);
  // Without a document the text follows the template, whose last token may call for a space or swallow one.
  const std::vector<TokenId> whole = encoder_.encode(with_spaces + text);
  const auto [in_opening, in_whole] = std::ranges::mismatch(opening_tokens, whole);
  if (in_opening == opening_tokens.end()) return {in_whole, whole.end()};
  return encoder_.encode_continuation(with_spaces.substr(opening.size()) + text);
}

DocumentPrompt::Question DocumentPrompt::question(int64_t context_tokens, std::string_view text,
                                                  std::string_view answer_prefix) const {
  const std::string closing =
      frame("").after_question + encoder_.protect(answer_prefix, PromptEncoder::Turn::assistant);
  return {after_context(context_tokens, encoder_.protect(text) + closing),
          std::ssize(encoder_.encode_continuation(closing))};
}

ReplyForm DocumentPrompt::reply_to(const Question& question) const {
  const std::span closing =
      std::span(question.tokens).last(std::min(question.closing_tokens, std::ssize(question.tokens)));
  const std::string text = pipeline_.tokenizer().decode(closing, /*keep_special=*/true);
  return {.starts_as_thinking = thinking_after(text) == PromptThinking::opened};
}

void DocumentPrompt::check_fit(std::string_view what, int64_t context_tokens, std::string_view text,
                               std::string_view answer_prefix) const {
  const int64_t total = context_tokens + std::ssize(question(context_tokens, text, answer_prefix).tokens);
  const int64_t limit = pipeline_.model().info()->max_positions;
  if (total > limit)
    fail("{}: the whole prompt has {} tokens, but the model's maximum length is {}", what, total, limit);
}

int64_t check_questions(const Pipeline& pipeline, const std::optional<Context>& earlier,
                        std::span<const Document> documents, const AnyPress& press, const CompressOptions& options,
                        std::span<const std::string> questions, std::string_view answer_prefix) {
  const DocumentPrompt prompt =
      earlier ? DocumentPrompt(pipeline, *earlier) : DocumentPrompt(pipeline, options.enable_thinking, options.system);
  // Then no length is known to be too much before the press has acted.
  const bool gains_room = traits_of(earlier ? earlier->session.press() : press).schedule.closes_gaps;
  const int64_t most_tokens = gains_room ? most_renumbered_tokens : pipeline.model().info()->max_positions;
  for (const Document& document : documents) check_text_size(pipeline, document.text.size(), most_tokens);
  int64_t tokens = earlier ? earlier->session.tokens_seen() : 0;
  tokens += token_count(earlier ? prompt.further_spans(tokens, documents)
                                : prompt.opening_spans(documents, options.protect_system));
  int64_t longest = 0;
  for (size_t i = 0; i < questions.size(); ++i) {
    if (!gains_room) prompt.check_fit(fmt::format("question {}", i + 1), tokens, questions[i], answer_prefix);
    longest = std::max(longest, std::ssize(prompt.question(tokens, questions[i], answer_prefix).tokens));
  }
  return longest;
}

}  // namespace kvpress::detail
