#include <kvpress/pipeline/conversation.hpp>

#include "core/fail.hpp"
#include "engine/context_spans.hpp"
#include "prompt/document_prompt.hpp"
#include "prompt/feeding.hpp"
#include "prompt/saved_notes.hpp"
#include "prompt/transcript.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::Transcript;

/// A decoding press counts steps. The last reply's ran on a fork, so they are taken again before the user's.
void count_as_steps(std::vector<ContextSpan>& from_reply, Schedule schedule) {
  if (!schedule.decoding || from_reply.empty()) return;
  from_reply.front().phase = Phase::generated;
  if (schedule.context) return;
  for (ContextSpan& span : std::span(from_reply).subspan(1)) span.phase = Phase::question;
}

/// A fork, so that a failure leaves the conversation as it was. Throws unless `tokens` more fit.
Session session_to_extend(const Session& session, const Transcript::Next& next, int64_t tokens) {
  Session extended = next.starts_over ? session.emptied() : session.fork();
  if (!extended.schedule().closes_gaps) extended.check_length(tokens, "the conversation");
  return extended;
}

/// Breaks off the feeding of a turn.
struct TurnCancelled : std::exception {};

}  // namespace

Conversation::Conversation(Pipeline pipeline, CompressOptions options, Transcript transcript, Session session)
    : pipeline_(std::move(pipeline)),
      options_(std::move(options)),
      transcript_(std::make_unique<Transcript>(std::move(transcript))),
      session_(std::move(session)) {
  detail::require_chat_template(pipeline_);
  // So that a template which takes no system prompt says so before the first turn.
  if (!options_.system.empty()) detail::DocumentPrompt(pipeline_, false, options_.system).context("");
  session_.expect_chat();
  session_.check_further_spans(2);  // Every turn is one.
  if (options_.session.cache_limit != 0) session_.set_cache_limit(options_.session.cache_limit);
}

Conversation::Conversation(const Pipeline& pipeline, const AnyPress& press, const CompressOptions& options,
                           std::vector<Message> opening)
    : Conversation(pipeline, options, Transcript(detail::with_system_message(std::move(opening), options.system)),
                   Session(pipeline.model().info(), press, options.session)) {}

Conversation::Conversation(Conversation&&) noexcept = default;
Conversation& Conversation::operator=(Conversation&&) noexcept = default;
Conversation::~Conversation() = default;

Conversation Conversation::from_context(Pipeline pipeline, const Context& context, CompressOptions options) {
  if (!options.system.empty() && options.system != context.system)
    fail("a system prompt comes before all documents, so a context cannot get another");
  detail::require_chat_template(pipeline);
  options.system = context.system;
  options.enable_thinking = options.enable_thinking || context.enable_thinking;
  Transcript transcript(context, {pipeline, options, context.session});
  return {std::move(pipeline), std::move(options), std::move(transcript), context.session.fork()};
}

const std::vector<Message>& Conversation::messages() const { return transcript_->messages(); }

Answer Conversation::say(std::string_view text, const AnswerOptions& options) {
  options.generate.validate();
  const Transcript::Setting setting{pipeline_, options_, session_};
  Transcript::Next next = transcript_->next_turn(text, options.answer_prefix, setting);
  detail::CutPrompt& prompt = next.prompt;
  Session session = session_to_extend(session_, next, std::ssize(prompt.tokens()));
  if (detail::feeds_question_as_history(session)) prompt.move_question_to_history(0);
  if (next.follows_reply && !options.generate.protect_prompt) count_as_steps(prompt.history, session.schedule());
  const ContextSpan message{{prompt.question.begin(), prompt.question.end() - prompt.closing_tokens}};

  CompressOptions feeding = options_;
  feeding.progress = [&](double part) {
    if (options_.progress) options_.progress(part);
    if (options.generate.cancel.stop_requested()) throw TurnCancelled();
  };
  std::vector<ContextSpan> history = std::exchange(prompt.history, {});
  detail::bound_question(prompt, session, detail::protected_token_count(history), options_);
  const LaterTokens later{std::ssize(message.tokens), std::ssize(prompt.question), options.generate.max_new_tokens};
  try {
    session = detail::with_spans_fed(pipeline_, std::move(session), std::move(history), feeding, later);
    GenerationRequest request = detail::reply_request(pipeline_, session.fork(), prompt, options_, options.generate);
    request.progress = feeding.progress;
    Answer answer = pipeline_.complete(std::move(request), options.on_text);
    if (answer.cancelled && answer.tokens.empty()) throw TurnCancelled();
    if (!message.tokens.empty()) {
      session = detail::with_spans_fed(pipeline_, std::move(session), {message}, options_,
                                       LaterTokens{.answer = later.answer});
    }
    transcript_->add_turn(std::move(next), text, options.answer_prefix + answer.text, setting);
    session_ = std::move(session);
    return answer;
  } catch (const TurnCancelled&) {
    return {{.session = session_.fork(), .cancelled = true}};
  }
}

void Conversation::add_documents(const std::vector<Document>& documents) {
  if (std::ranges::all_of(documents, &std::string::empty, &Document::text)) return;
  Transcript::Next next = transcript_->next_documents({pipeline_, options_, session_});
  std::vector<ContextSpan> spans = std::move(next.prompt.history);
  // The message's heading is too short to be compressed alone.
  ContextSpan heading;
  if (!next.follows_documents && !spans.empty() && !spans.back().protect) {
    heading = std::move(spans.back());
    spans.pop_back();
  }
  std::string spaces = next.follows_documents ? "" : next.prompt.spaces_before_documents;
  const detail::PromptEncoder encoder(pipeline_);
  for (const Document& document : documents) {
    if (document.text.empty()) continue;
    detail::check_text_size(pipeline_, document.text.size(), detail::most_further_tokens(session_));
    ContextSpan& span = spans.emplace_back(std::exchange(heading, {}));
    span.protect = document.protect;
    span.opening_tokens = std::ssize(span.tokens);
    std::ranges::copy(encoder.encode_continuation(std::exchange(spaces, "") + encoder.protect(document.text)),
                      back_inserter(span.tokens));
  }
  Session session = session_to_extend(session_, next, detail::token_count(spans));
  session_ = detail::with_spans_fed(pipeline_, std::move(session), std::move(spans), options_);
  transcript_->add_documents(std::move(next));
}

void Conversation::save(const std::filesystem::path& file) const {
  detail::OrderedJson history = transcript_->json({pipeline_, options_, session_});
  history["protect_system"] = options_.protect_system;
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
  Transcript transcript(saved);
  const std::vector<Message>& messages = transcript.messages();
  const bool has_system = !messages.empty() && messages[0].role == "system";
  if (!options.system.empty() && (has_system ? messages[0].content : notes["system"]) != options.system)
    fail("{} holds a conversation that began with another system prompt", file.string());
  options.system = notes["system"];
  options.enable_thinking = options.enable_thinking || notes["enable_thinking"] == "true";
  options.protect_system = saved["protect_system"].flag_or(true);
  return {std::move(pipeline), std::move(options), std::move(transcript), std::move(session)};
}

}  // namespace kvpress
