#include "prompt/chat_prompt.hpp"

#include "core/fail.hpp"
#include "session/byte_plan.hpp"
#include "text/json_chat.hpp"

namespace kvpress::detail {
namespace {

/// A noncharacter (U+FFFF), as a message that no real one starts like.
constexpr std::string_view stand_in = "\xEF\xBF\xBF";

/// Of a user's message, the reply sees this many last tokens uncompressed. What comes before them is rather a document.
constexpr int64_t exact_question_tokens = 256;

int64_t exact_tokens_under(const AnyPress& press) {
  if (press && press->schedule().question) return std::numeric_limits<int32_t>::max();
  return press && press->schedule().context ? exact_question_tokens : 0;
}

int64_t common_length(std::span<const TokenId> a, std::span<const TokenId> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

/// Adds the tokens from `fed` to `end` as a span, if there are any.
void cut_span(std::vector<ContextSpan>& spans, std::span<const TokenId> whole, int64_t& fed, int64_t end,
              bool protect) {
  if (end <= fed) return;
  spans.push_back({{whole.begin() + fed, whole.begin() + end}, protect});
  fed = end;
}

}  // namespace

std::vector<Message> with_system_message(std::vector<Message> messages, const std::string& system) {
  if (system.empty()) return messages;
  if (!messages.empty() && messages.front().role == "system")
    fail("give the system prompt as CompressOptions::system or as a message, not both");
  messages.insert(messages.begin(), {"system", system});
  return messages;
}

ChatPrompt::ChatPrompt(const Pipeline& pipeline, std::vector<Message> messages,
                       const std::vector<size_t>& with_documents, const CompressOptions& options)
    : pipeline_(pipeline),
      encoder_(pipeline),
      messages_(std::move(messages)),
      marked_(messages_),
      enable_thinking_(options.enable_thinking),
      protect_system_(options.protect_system) {
  if (!pipeline.chat().exists()) throw InputError(no_chat_template);
  for (Message& message : marked_) {
    const bool is_reply = message.role == "assistant";
    message.content =
        encoder_.protect(message.content, is_reply ? PromptEncoder::Turn::assistant : PromptEncoder::Turn::user);
  }
  if (with_documents.empty()) return;
  // A run of stand-ins that is longer than any in the messages, so that none of them can spell it.
  marker_ = stand_in;
  const auto spells_marker = [&](const Message& message) { return message.content.find(marker_) != std::string::npos; };
  while (std::ranges::any_of(marked_, spells_marker)) marker_ += marker_;
  marker_ = fmt::format("[{}]", marker_);
  for (const size_t index : with_documents) marked_.at(index).content.insert(0, marker_);
}

void ChatPrompt::check_messages(size_t first_message, const Session& session) const {
  for (const Message& message : std::span(messages_).subspan(first_message))
    encoder_.check_size(message.content, most_further_tokens(session));
  for (const size_t index : JsonChat::of(marked_).dropped_by(pipeline_.chat(), {.enable_thinking = enable_thinking_})) {
    if (index >= first_message)
      fail("the chat template leaves out message {}, whose role is {:?}; join it with another", index + 1,
           marked_[index].role);
  }
}

void ChatPrompt::warn_if_system_moves(Session& session) const {
  if (marked_.size() <= 2 || marked_[0].role != "system" || !protect_system_ || !session.press()) return;
  const std::vector<TokenId> first_turn = encode(render(std::span(marked_).first(2), false));
  const std::vector<TokenId> whole = encode(render(marked_, false));
  if (common_length(first_turn, whole) < span_end(0, first_turn))
    session.warn("the chat template moves the system prompt to a later turn, where the press may evict it");
}

std::string ChatPrompt::render(std::span<const Message> messages, bool opens_reply) const {
  return pipeline_.chat().render(messages, {opens_reply, enable_thinking_});
}

std::vector<TokenId> ChatPrompt::encode(std::string_view text) const {
  std::vector<TokenId> tokens;
  for (bool is_first = true;; is_first = false) {
    const size_t documents = marker_.empty() ? text.npos : text.find(marker_);
    const std::string_view piece = documents == text.npos ? text : without_last_spaces(text.substr(0, documents));
    std::ranges::copy(is_first ? encoder_.encode(piece) : encoder_.encode_continuation(piece), back_inserter(tokens));
    if (documents == text.npos) return tokens;
    text.remove_prefix(documents + marker_.size());
  }
}

Message ChatPrompt::as_stand_in(const Message& message) const {
  const bool has_documents = !marker_.empty() && message.content.starts_with(marker_);
  return {message.role, (has_documents ? marker_ : "") + std::string(stand_in)};
}

/// A user's span ends with the message. Any other runs on to the next message's text, because a template may render a
/// last reply otherwise than an earlier one, and may put a system prompt inside the user's turn.
int64_t ChatPrompt::span_end(size_t message, std::span<const TokenId> whole) const {
  std::vector<Message> start(marked_.begin(), marked_.begin() + static_cast<int64_t>(message) + 1);
  if (message + 1 == marked_.size() || start.back().role == "user")
    return common_length(whole, encode(render(start, false)));
  start.push_back(as_stand_in(marked_[message + 1]));
  return common_length(whole, encode(render(start, false)));
}

int64_t ChatPrompt::end_of_fed(std::span<const TokenId> fed, size_t first_message, std::span<const TokenId> now) const {
  // It lies at most a message's heading before the first text that is not fed.
  constexpr int64_t longest_heading = 64;
  std::vector<Message> changed = marked_;
  changed.at(first_message) = as_stand_in(marked_[first_message]);
  const int64_t text_start = common_length(now, encode(render(changed, false)));
  int64_t best_end = 0;
  int64_t best_run = 0;
  for (int64_t end = text_start; end > std::max<int64_t>(0, text_start - longest_heading); --end) {
    const std::span<const TokenId> before = now.first(end);
    const int64_t run = std::mismatch(fed.rbegin(), fed.rend(), before.rbegin(), before.rend()).first - fed.rbegin();
    if (run <= best_run) continue;
    best_run = run;
    best_end = end;
  }
  if (best_run == 0) fail("the chat template rewrites earlier turns, so that the conversation cannot go on from them");
  return best_end;
}

std::vector<ContextSpan> ChatPrompt::earlier_spans(std::span<const TokenId> whole, int64_t& fed_tokens,
                                                   size_t first_message, int64_t exact_tokens) const {
  std::vector<ContextSpan> spans;
  for (size_t i = first_message; i + 1 < marked_.size(); ++i) {
    const int64_t end = span_end(i, whole);
    if (marked_[i].role == "user") cut_span(spans, whole, fed_tokens, end - exact_tokens, false);
    cut_span(spans, whole, fed_tokens, end, protect_system_ && marked_[i].role == "system");
  }
  return spans;
}

ChatPrompt::Turn ChatPrompt::turn(int64_t fed_tokens, size_t first_message, const Session& session,
                                  std::string_view answer_prefix) const {
  const std::vector<TokenId> whole =
      encode(render(marked_, true) + encoder_.protect(answer_prefix, PromptEncoder::Turn::assistant));
  if (whole.empty()) fail("the chat template gives an empty prompt");
  const int64_t exact_tokens = exact_tokens_under(session.press());
  // The reply needs at least one token to continue from.
  const int64_t end = std::min(span_end(marked_.size() - 1, whole), std::ssize(whole) - 1);
  fed_tokens = std::min(fed_tokens, end);
  Turn turn{.history = earlier_spans(std::span(whole).first(end), fed_tokens, first_message, exact_tokens)};
  cut_span(turn.history, whole, fed_tokens, end - exact_tokens, protect_system_ && marked_.back().role == "system");
  turn.question.assign(whole.begin() + fed_tokens, whole.end());
  turn.closing_tokens = std::ssize(whole) - end;
  turn.reply = encoder_.reply_after(turn.question, turn.closing_tokens);
  turn.question_as_history.tokens.assign(whole.begin() + fed_tokens, whole.begin() + end);
  turn.all_history.assign(whole.begin(), whole.begin() + end);
  return turn;
}

ChatPrompt::Opening ChatPrompt::opening(int64_t fed_tokens, size_t first_message, const Session& session) const {
  const std::string text = render(marked_, false);
  const size_t documents = text.rfind(marker_);
  if (documents == std::string::npos) fail("the chat template does not show the user's message as it is");
  const std::string_view before = without_last_spaces(std::string_view(text).substr(0, documents));
  Opening opening{.all_history = encode(before), .spaces = text.substr(before.size(), documents - before.size())};
  const int64_t end = std::ssize(opening.all_history);
  fed_tokens = std::min(fed_tokens, end);
  opening.history = earlier_spans(opening.all_history, fed_tokens, first_message, exact_tokens_under(session.press()));
  cut_span(opening.history, opening.all_history, fed_tokens, end, false);
  return opening;
}

}  // namespace kvpress::detail
