#include "prompt/transcript.hpp"

#include "core/fail.hpp"
#include "prompt/document_prompt.hpp"

namespace kvpress::detail {
namespace {

/// A template always sees so many messages at each end of what is fed.
constexpr size_t shown_messages = 3;

std::vector<TokenId> before_closing(const CutPrompt& prompt) {
  std::vector<TokenId> tokens = prompt.tokens();
  tokens.resize(tokens.size() - prompt.closing_tokens);
  return tokens;
}

/// Documents take the place of the newest message.
std::vector<TokenId> before_documents(CutPrompt prompt) {
  prompt.question.clear();
  return prompt.tokens();
}

int64_t common_end(std::span<const TokenId> a, std::span<const TokenId> b) {
  return std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
}

/// A saved message has what Conversation's constructor was given.
Message read_message(const Field& saved) {
  Message message{saved["role"].text(), saved["content"].is_list() ? "" : saved["content"].text()};
  if (saved["content"].is_list()) {
    for (const Field& part : saved["content"].items())
      message.parts.push_back({part["text"].text(), part["breakpoint"].flag_or(false)});
  }
  if (saved["name"]) message.name = saved["name"].text();
  if (saved["tool_call_id"]) message.tool_call_id = saved["tool_call_id"].text();
  if (saved["reasoning_content"]) message.reasoning = saved["reasoning_content"].text();
  if (!saved["tool_calls"]) return message;
  for (const Field& call : saved["tool_calls"].items())
    message.tool_calls.push_back(
        {call["function"]["name"].text(), call["function"]["arguments"].text(), call["id"].text()});
  return message;
}

OrderedJson saved_message(const Message& message) {
  OrderedJson json = json_of(message);
  for (size_t i = 0; i < message.parts.size(); ++i) json["content"][i]["breakpoint"] = message.parts[i].breakpoint;
  for (size_t i = 0; i < message.tool_calls.size(); ++i)
    json["tool_calls"][i]["function"]["arguments"] = message.tool_calls[i].arguments;
  return json;
}

}  // namespace

Transcript::Transcript(const Context& context, const Setting& setting)
    : fed_(DocumentPrompt(setting.pipeline, setting.options.enable_thinking, context.system).context("")) {
  if (std::ssize(fed_) == context.tokens()) {
    messages_ = with_system_message({}, context.system);
    fed_messages_ = messages_.size();
  } else {
    with_documents_ = {0};
    fed_ = render_fed(0, setting);
  }
}

Transcript::Transcript(const Field& saved) {
  for (const Field& message : saved["messages"].items()) messages_.push_back(read_message(message));
  const int64_t count = std::ssize(messages_);
  for (const Field& index : saved["with_documents"].items()) with_documents_.push_back(index.integer(0, count));
  for (const Field& token : saved["fed"].items()) fed_.push_back(static_cast<TokenId>(token.integer(0)));
  fed_messages_ = saved["fed_messages"].integer(0, count);
}

OrderedJson Transcript::json(const Setting& setting) const {
  OrderedJson messages = OrderedJson::array();
  for (const Message& message : messages_) messages.push_back(saved_message(message));
  return {{"messages", std::move(messages)},
          {"with_documents", with_documents_},
          {"fed", hidden_ == 0 ? fed_ : render_fed(0, setting)},
          {"fed_messages", fed_messages_}};
}

Chat Transcript::chat_of(size_t count, size_t hidden, const std::optional<std::string>& newest,
                         const Setting& setting) const {
  Chat chat{.options = {.enable_thinking = setting.options.enable_thinking}};
  const auto show = [&](size_t index, const Message& message) {
    if (std::ranges::binary_search(with_documents_, index)) chat.with_documents.push_back(chat.messages.size());
    chat.messages.push_back(message);
  };
  for (size_t index = 0; index < count; index += index + 1 == shown_messages ? hidden + 1 : 1)
    show(index, messages_[index]);
  if (newest) show(count, {"user", *newest});
  return chat;
}

std::vector<TokenId> Transcript::render_fed(size_t hidden, const Setting& setting) const {
  const Chat chat = chat_of(fed_messages_, hidden, awaits_message() ? std::optional("") : std::nullopt, setting);
  const CutPrompt prompt = cut_for_session(chat, setting.pipeline, setting.options, setting.session);
  return awaits_message() ? before_documents(prompt) : before_closing(prompt);
}

/// For a template that has rewritten what was fed. That ends at the cut after its last message, or with some of the
/// template's tokens after that cut, if it comes from a Context or was cut by another rule.
int64_t Transcript::end_of_fed(const CutPrompt& prompt) const {
  constexpr int64_t longest_heading = 64;
  if (prompt.has_lost_cuts)
    fail("the chat template rewrites earlier turns, so that the conversation cannot go on from them");
  int64_t cut = 0;
  for (const auto& [mark, tokens_before] : prompt.cuts) {
    const size_t message = mark.message + (mark.message < shown_messages ? 0 : hidden_);
    const bool is_fed = message < fed_messages_ || (mark.kind == Mark::Kind::documents && awaits_message());
    if (mark.kind == Mark::Kind::opening_end || (is_fed && !mark.is_of_system())) cut = tokens_before;
  }
  const std::vector<TokenId> now = prompt.tokens();
  // Beyond the next cut, a turn that repeats the last would match too.
  const auto next = std::ranges::upper_bound(prompt.cuts, cut, {}, &CutPrompt::Cut::tokens_before);
  int64_t more = std::min(longest_heading, (next == prompt.cuts.end() ? std::ssize(now) : next->tokens_before) - cut);
  while (common_end(fed_, std::span(now).subspan(cut, more)) < more) --more;
  return cut + more;
}

Transcript::Next Transcript::next(const std::string& text, std::string_view answer_prefix, bool adds_documents,
                                  const Setting& setting) const {
  const auto cut = [&](size_t hidden) {
    Chat chat = chat_of(messages_.size(), hidden, text, setting);
    if (adds_documents && !awaits_message()) chat.with_documents.push_back(chat.messages.size() - 1);
    chat.answer_prefix = answer_prefix;
    Next next{.prompt = cut_for_session(chat, setting.pipeline, setting.options, setting.session),
              .follows_documents = awaits_message()};
    next.fed = adds_documents ? before_documents(next.prompt) : before_closing(next.prompt);
    return next;
  };
  Next next = cut(hidden_);
  int64_t fed_tokens = std::ssize(fed_);
  // Some templates rewrite earlier turns, by moving the system prompt or by printing the date. Documents cannot be fed
  // again, and a system prompt is protected where it was, so then the earlier turns stay as they were fed.
  if (std::ranges::mismatch(fed_, next.prompt.tokens()).in1 != fed_.end()) {
    const bool protects_system = setting.session.press() && setting.options.protect_system && !messages_.empty() &&
                                 messages_.front().role == "system";
    if (with_documents_.empty() && !protects_system) {
      next = cut(0);
      next.starts_over = true;
      return next;
    }
    fed_tokens = end_of_fed(next.prompt);
  }
  if (std::ssize(next.fed) < fed_tokens) next.fed = fed_;  // An empty message has no cut.
  next.prompt.skip(fed_tokens);
  // Further copies of a system prompt would fill the cache.
  for (ContextSpan& span : next.prompt.history) span.protect = span.protect && fed_.empty();
  next.follows_reply = fed_messages_ > 0 && fed_messages_ < messages_.size();
  return next;
}

Transcript::Next Transcript::next_turn(std::string_view text, std::string_view answer_prefix,
                                       const Setting& setting) const {
  return next(std::string(text), answer_prefix, /*adds_documents=*/false, setting);
}

Transcript::Next Transcript::next_documents(const Setting& setting) const {
  return next("", "", /*adds_documents=*/true, setting);
}

void Transcript::add_turn(Next next, std::string_view text, std::string reply, const Setting& setting) {
  if (next.starts_over) hidden_ = 0;
  fed_ = std::move(next.fed);
  messages_.push_back({"user", std::string(text)});
  fed_messages_ = messages_.size();
  messages_.push_back({"assistant", std::move(reply)});
  hide_older_messages(setting);
}

void Transcript::add_documents(Next next) {
  if (next.starts_over) hidden_ = 0;
  fed_ = std::move(next.fed);
  fed_messages_ = messages_.size();
  if (!awaits_message()) with_documents_.push_back(messages_.size());
}

void Transcript::hide_older_messages(const Setting& setting) {
  if (fed_messages_ < 2 * shown_messages + hidden_ + 2) return;
  const size_t hidden = (fed_messages_ - 2 * shown_messages) / 2 * 2;  // In pairs, so that roles still take turns
  std::vector<TokenId> fed;
  try {
    fed = render_fed(hidden, setting);
  } catch (const InputError&) {
    return;  // The template needs them.
  }
  const int64_t common_start = std::ranges::mismatch(fed, fed_).in1 - fed.begin();
  if (common_start + common_end(fed, fed_) < std::ssize(fed)) return;
  hidden_ = hidden;
  fed_ = std::move(fed);
}

}  // namespace kvpress::detail
