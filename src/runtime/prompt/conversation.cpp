#include <kvpress/pipeline/conversation.hpp>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "engine/context_spans.hpp"
#include "prompt/chat_prompt.hpp"
#include "prompt/feeding.hpp"
#include "prompt/saved_notes.hpp"
#include "text/json_chat.hpp"

namespace kvpress {
namespace {

using detail::ChatPrompt;
using detail::fail;

/// A decoding press counts steps. The last reply's ran on a fork, so they are taken again before the user's.
void count_as_steps(std::vector<ContextSpan>& from_reply, Schedule schedule) {
  if (!schedule.decoding || from_reply.empty()) return;
  from_reply.front().phase = Phase::generated;
  if (schedule.context) return;
  for (ContextSpan& span : std::span(from_reply).subspan(1)) span.phase = Phase::question;
}

/// Breaks off the feeding of a turn.
struct TurnCancelled : std::exception {};

}  // namespace

Conversation::Conversation(Pipeline pipeline, CompressOptions options, History history, Session session)
    : pipeline_(std::move(pipeline)),
      options_(std::move(options)),
      history_(std::move(history)),
      session_(std::move(session)) {
  if (!pipeline_.chat().exists()) throw InputError(detail::no_chat_template);
  // So that a template which takes no system prompt says so before the first turn.
  if (!options_.system.empty()) detail::PromptEncoder(pipeline_).with_system(options_.system).context("", false);
  session_.expect_chat();
  session_.check_further_spans(2);  // Every turn is one.
  if (options_.session.cache_limit != 0) session_.set_cache_limit(options_.session.cache_limit);
}

Conversation::Conversation(const Pipeline& pipeline, const AnyPress& press, const CompressOptions& options,
                           std::vector<Message> opening)
    : Conversation(pipeline, options, {.messages = detail::with_system_message(std::move(opening), options.system)},
                   Session(pipeline.model().info(), press, options.session)) {}

Conversation Conversation::from_context(Pipeline pipeline, const Context& context, CompressOptions options) {
  if (!options.system.empty() && options.system != context.system)
    fail("a system prompt comes before all documents, so a context cannot get another");
  options.system = context.system;
  options.enable_thinking = options.enable_thinking || context.enable_thinking;
  History history;
  std::vector<TokenId> opening =
      detail::PromptEncoder(pipeline).with_system(context.system).context("", options.enable_thinking);
  if (std::ssize(opening) == context.tokens()) {
    history = {.messages = detail::with_system_message({}, context.system), .fed = std::move(opening)};
    history.fed_messages = history.messages.size();
  } else {
    history.with_documents = {0};
    history.fed = ChatPrompt(pipeline, {{"user", ""}}, {0}, options).opening(0, 0, context.session).all_history;
  }
  return {std::move(pipeline), std::move(options), std::move(history), context.session.fork()};
}

/// A fork, so that a failure leaves the conversation as it was. `tokens` are all the chat's, as they are rendered now.
Session Conversation::session_to_extend(History& history, const ChatPrompt& prompt,
                                        std::span<const TokenId> tokens) const {
  if (std::ranges::mismatch(history.fed, tokens).in1 == history.fed.end()) return session_.fork();
  // Some templates rewrite earlier turns, by moving the system prompt or by printing the date. Documents cannot be fed
  // again, and a system prompt that has moved would not be protected, so then the earlier turns stay as they were fed.
  const bool protects_system = session_.press() && options_.protect_system && !history.messages.empty() &&
                               history.messages.front().role == "system";
  if (!history_.with_documents.empty() || protects_system) {
    history.fed.assign(tokens.begin(), tokens.begin() + prompt.end_of_fed(history.fed, history.fed_messages, tokens));
    return session_.fork();
  }
  history.fed.clear();
  history.fed_messages = 0;
  return session_.emptied();
}

Answer Conversation::say(std::string_view text, const AnswerOptions& options) {
  options.generate.validate();
  History history = history_;
  history.messages.push_back({"user", std::string(text)});
  const ChatPrompt prompt(pipeline_, history.messages, history.with_documents, options_);
  prompt.check_messages(history.fed_messages, session_);
  const auto next_turn = [&] {
    return prompt.turn(std::ssize(history.fed), history.fed_messages, session_, options.answer_prefix);
  };
  ChatPrompt::Turn turn = next_turn();
  Session session = session_to_extend(history, prompt, turn.all_history);
  if (history.fed != history_.fed) turn = next_turn();
  if (history.fed_messages == 0) prompt.warn_if_system_moves(session);

  const bool follows_reply = history.fed_messages > 0 && history.fed_messages + 1 < history.messages.size();
  if (follows_reply && !options.generate.protect_prompt) count_as_steps(turn.history, session.schedule());
  CompressOptions feeding = options_;
  feeding.question_tokens = std::ssize(turn.question);
  feeding.answer_tokens = options.generate.max_new_tokens;
  feeding.progress = [&](double part) {
    if (options_.progress) options_.progress(part);
    if (options.generate.cancel.stop_requested()) throw TurnCancelled();
  };
  if (!session.schedule().closes_gaps)
    session.check_length(detail::token_count(turn.history) + std::ssize(turn.question), "the conversation");
  try {
    session = detail::with_spans_fed(pipeline_, std::move(session), std::move(turn.history), feeding);
  } catch (const TurnCancelled&) {
    return {{.session = session_.fork(), .cancelled = true}};
  }
  Answer answer = pipeline_.complete({.session = session.fork(),
                                      .question = std::move(turn.question),
                                      .options = options.generate,
                                      .closing_tokens = turn.closing_tokens,
                                      .prompt = pipeline_.prompt_info(options_.enable_thinking),
                                      .reply = turn.reply},
                                     options.on_text);
  feeding.question_tokens = feeding.answer_tokens = 0;
  feeding.progress = options_.progress;
  session = detail::with_spans_fed(pipeline_, std::move(session), {std::move(turn.question_as_history)}, feeding);

  history.fed = std::move(turn.all_history);
  history.fed_messages = history.messages.size();
  history.messages.push_back({"assistant", options.answer_prefix + answer.text});
  history_ = std::move(history);
  session_ = std::move(session);
  return answer;
}

void Conversation::add_documents(const std::vector<Document>& documents) {
  if (std::ranges::all_of(documents, &std::string::empty, &Document::text)) return;
  History history = history_;
  std::vector<Message> messages = history.messages;
  const bool has_documents = !history.with_documents.empty() && history.with_documents.back() == messages.size();
  if (!has_documents) history.with_documents.push_back(messages.size());
  messages.push_back({"user", ""});
  const ChatPrompt prompt(pipeline_, std::move(messages), history.with_documents, options_);
  prompt.check_messages(history.fed_messages, session_);
  const auto next_opening = [&] { return prompt.opening(std::ssize(history.fed), history.fed_messages, session_); };
  ChatPrompt::Opening opening = next_opening();
  Session session = session_to_extend(history, prompt, opening.all_history);
  if (history.fed != history_.fed) opening = next_opening();
  if (history.fed_messages == 0) prompt.warn_if_system_moves(session);

  const detail::PromptEncoder encoder(pipeline_);
  std::vector<ContextSpan> spans = std::move(opening.history);
  std::string spaces = has_documents ? "" : opening.spaces;
  for (const Document& document : documents) {
    if (document.text.empty()) continue;
    encoder.check_size(document.text, detail::most_further_tokens(session));
    spans.push_back({encoder.encode_continuation(spaces + encoder.protect(document.text)), document.protect});
    spaces.clear();
  }
  if (history.fed.empty() && history.messages.empty() && spans.size() > 1) {
    // The template's opening is too short to be compressed alone, and holds the attention sinks.
    spans[1].opening_tokens = std::ssize(spans[0].tokens);
    spans[1].tokens.insert(spans[1].tokens.begin(), spans[0].tokens.begin(), spans[0].tokens.end());
    spans.erase(spans.begin());
  }
  session = detail::with_spans_fed(pipeline_, std::move(session), std::move(spans), options_);

  history.fed = std::move(opening.all_history);
  history.fed_messages = history.messages.size();
  history_ = std::move(history);
  session_ = std::move(session);
}

void Conversation::save(const std::filesystem::path& file) const {
  const detail::OrderedJson history{{"messages", detail::JsonChat::of(history_.messages).messages},
                                    {"with_documents", history_.with_documents},
                                    {"fed", history_.fed},
                                    {"fed_messages", history_.fed_messages},
                                    {"protect_system", options_.protect_system}};
  detail::Notes notes = detail::prompt_notes(options_.enable_thinking, options_.system, pipeline_.digests());
  notes[detail::conversation_note] = detail::dump(history);
  session_.save(file, notes);
}

Conversation Conversation::load(Pipeline pipeline, const std::filesystem::path& file, CompressOptions options,
                                const std::function<AnyPress(const std::string&)>& make_press) {
  detail::SavedCache cache = detail::SavedCache::load(pipeline, file, make_press);
  if (!cache.notes.contains(detail::conversation_note))
    return from_context(std::move(pipeline), std::move(cache).as_context(), std::move(options));

  auto& [session, notes] = cache;
  const detail::Json document = detail::parse_json(notes[detail::conversation_note], file.string());
  const detail::Field saved(document, file);
  History history;
  for (const detail::Field& message : saved["messages"].items())
    history.messages.push_back({message["role"].text(), message["content"].text()});
  const int64_t messages = std::ssize(history.messages);
  for (const detail::Field& index : saved["with_documents"].items())
    history.with_documents.push_back(index.integer(0, messages));
  for (const detail::Field& token : saved["fed"].items()) history.fed.push_back(static_cast<TokenId>(token.integer(0)));
  history.fed_messages = saved["fed_messages"].integer(0, messages);
  const bool has_system = messages > 0 && history.messages[0].role == "system";
  if (!options.system.empty() && (has_system ? history.messages[0].content : notes["system"]) != options.system)
    fail("{} holds a conversation that began with another system prompt", file.string());
  options.system = notes["system"];
  options.enable_thinking = options.enable_thinking || notes["enable_thinking"] == "true";
  options.protect_system = saved["protect_system"].flag_or(true);
  return {std::move(pipeline), std::move(options), std::move(history), std::move(session)};
}

}  // namespace kvpress
