#include "server/orders.hpp"

#include "engine/context_spans.hpp"
#include "server/secrets.hpp"
#include "store/digests.hpp"

namespace kvpress::server {
namespace {

constexpr int64_t long_question_tokens = 256;
/// To reserve memory for, if a request gives no limit. The model's whole length would let few run at once.
constexpr int64_t open_answer_tokens = 1024;

/// They take memory that no cache limit counts.
void check_logprob_count(const Order& order, int64_t max_positions) {
  constexpr int64_t most_logprobs = int64_t{1} << 20;
  const AnswerFields& fields = order.fields;
  if (!fields.top_logprobs) return;
  int64_t tokens = 0;
  for (const Prompt& prompt : order.prompts)
    tokens += std::min(fields.max_tokens.value_or(max_positions), max_positions) +
              (fields.echo ? std::ssize(prompt.tokens()) : 0);
  const int64_t count = tokens * fields.answers * (1 + *fields.top_logprobs);
  if (count <= most_logprobs) return;
  throw ApiError(
      400,
      fmt::format(
          "a reply may have {} logprobs, but this one could have {}; ask for fewer tokens, answers or alternatives",
          most_logprobs, count),
      "", "logprobs");
}

bool is_lossy(const Session& session) { return session.press() || session.is_quantized(); }

/// Makes a long newest message a span, so that several answers feed it once. If the cache is lossy, a later turn has
/// the message compressed and no use for this span.
void share_long_question(Prompt& prompt, const Session& session, bool has_several_answers) {
  const int64_t asked = std::ssize(prompt.question) - prompt.closing_tokens;
  if (asked < long_question_tokens || prompt.closing_tokens == 0 || session.schedule().question) return;
  prompt.move_question_to_history(0, /*protect=*/is_lossy(session),
                                  /*is_stored=*/!is_lossy(session) || has_several_answers);
}

/// In a chat that its press keeps within the limit, a newest message that may not fit is pressed, but for its end.
void press_oversized_question(Prompt& prompt, const Session& session) {
  const int64_t capacity = session.options().cache_limit / session.model()->token_bytes();
  const int64_t sure_room = std::max<int64_t>(0, capacity - detail::protected_token_count(prompt.history)) / 8;
  const int64_t room = std::max(sure_room, capacity * 3 / 4 - detail::token_count(prompt.history));
  if (capacity > 0 && std::ssize(prompt.question) > room)
    prompt.move_question_to_history(std::min(sure_room, long_question_tokens));
}

/// Equal for those who may share prefixes, and so could tell what each other has sent. It gives no secret away.
std::string tenant_of(const Field& request, std::string_view key) {
  std::string tenant = key.empty() ? "" : "key" + sha256(key);
  if (const Field salt = request["cache_salt"]) {
    if (salt.text().empty()) salt.refuse("is empty, which would not keep a tenant apart");
    return tenant + sha256(salt.text());
  }
  for (const char* const name : {"user", "safety_identifier"}) {
    if (request[name]) tenant += name + sha256(request[name].json().dump());
  }
  return tenant;
}

}  // namespace

OrderReader::OrderReader(const Pipeline& pipeline, const ServerOptions& options)
    : pipeline_(pipeline),
      options_(options),
      prompts_(pipeline),
      presses_(options.press),
      sampling_(read_sampling_defaults(pipeline.model().folder())),
      prompt_infos_{pipeline.prompt_info(false), pipeline.prompt_info(true)},
      press_files_(detail::dump(
          detail::PressFiles(options.plugins)
              .settings_of(options.press.bound_to(pipeline.model().info()), *pipeline.model().info())["digests"])) {
  const Session trial(pipeline.model().info(), options.press, options.session);
  trial.check_further_spans(2);  // Every message is one.
}

bool OrderReader::enables_thinking(const Field& request) const {
  const Field variables = request["chat_template_kwargs"];
  const bool enable = variables["enable_thinking"].flag_or(options_.enable_thinking && !request["reasoning_effort"]);
  if (variables && variables.json().size() > variables.json().count("enable_thinking"))
    variables.refuse("may have only enable_thinking");
  return enable;
}

/// Saved prefixes must not outlive a change of a plugin or an asset.
std::string OrderReader::prefix_salt(const Field& request, std::string_view key) const {
  return sha256(request["press"] ? "{}" : press_files_).substr(0, 16) + tenant_of(request, key);
}

Order OrderReader::read(const Field& request, std::string_view body, std::string_view key, Endpoint endpoint) const {
  refuse_unsupported_fields(request, endpoint);
  const std::string& served = options_.served_model_name;
  if (request["model"].text_or(served) != served && !served.empty()) throw ApiError::unknown_model(served);
  Order order{.endpoint = endpoint,
              .fields = AnswerFields(request, endpoint, sampling_),
              .press = presses_.make(request).bound_to(pipeline_.model().info()),
              .prefix_salt = prefix_salt(request, key),
              .enable_thinking = enables_thinking(request),
              .allows_parallel_calls = request["parallel_tool_calls"].flag_or(true)};
  if (endpoint == Endpoint::completion) {
    order.prompts = prompts_.completions(request);
  } else {
    order.chat = read_chat(request, body, {.enable_thinking = order.enable_thinking});
    order.prompts.push_back(prompts_.of_chat(order.chat, request));
    prompts_.check_length(order.prompts[0], "messages");
  }
  check_logprob_count(order, pipeline_.model().info()->max_positions);
  return order;
}

Session OrderReader::session_for(const Order& order) const {
  Session session(pipeline_.model().info(), order.press, options_.session);
  session.expect_chat();
  if (session.schedule().tends_chats) session.set_cache_limit(options_.engine.cache_limit);
  return session;
}

std::optional<GenerationRequest> OrderReader::request_ahead(const Order& order, const Message& reply) const {
  Session session = session_for(order);
  // An exact cache has a long message stored already, and only the reply to feed.
  if (!is_lossy(session)) return std::nullopt;
  detail::Chat chat = order.chat;
  chat.messages.push_back(reply);
  // Templates render a reply by what follows it.
  chat.messages.push_back(reply.tool_calls.empty()
                              ? Message{"user", "?"}
                              : Message{.role = "tool", .content = "?", .tool_call_id = reply.tool_calls[0].id});
  try {
    return GenerationRequest{.session = std::move(session),
                             .options = {.max_new_tokens = 0},
                             .context = prompts_.of_chat(chat).history,
                             .prompt = prompt_infos_[order.enable_thinking ? 1 : 0],
                             .prefix_salt = order.prefix_salt};
  } catch (const std::exception&) {  // The client will hear why, if it does send this.
    return std::nullopt;
  }
}

GenerationRequest OrderReader::request_for(const Order& order, int64_t choice) const {
  Session session = session_for(order);
  Prompt prompt = order.prompt_of(choice);
  press_oversized_question(prompt, session);
  share_long_question(prompt, session, order.fields.answers > 1);
  const std::optional<int64_t>& max_tokens = order.fields.max_tokens;
  GenerationRequest request{
      .session = std::move(session),
      .question = std::move(prompt.question),
      .options = order.fields.options_for(choice % order.fields.answers),
      .closing_tokens = prompt.closing_tokens,
      .context = std::move(prompt.history),
      .prompt = prompt_infos_[order.enable_thinking ? 1 : 0],
      .tokenizer = pipeline_.tokenizer(),
      .prefix_salt = order.prefix_salt,
      // A plain prompt is no question, so a decoding press may evict from all of it.
      .protect_question = order.endpoint == Endpoint::chat,
      .reserved_tokens = order.fields.asks_for_tokens ? std::nullopt : std::optional(open_answer_tokens),
      .reply = prompt.reply};
  if (prompt.has_lost_cuts) request.session.warn(detail::lost_cuts_warning);
  // An engine feeds no question for an answer of no tokens. Some presses would let an answer go on for ever.
  const int64_t longest = pipeline_.model().info()->max_positions;
  request.options.max_new_tokens = std::clamp<int64_t>(max_tokens.value_or(longest), 1, longest);
  return request;
}

}  // namespace kvpress::server
