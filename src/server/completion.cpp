#include "server/completion.hpp"

#include <fmt/format.h>

#include <random>

#include "text/unicode.hpp"

namespace kvpress::server {
namespace {

std::string random_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace

Completion::Completion(std::shared_ptr<const Order> order, Tokenizer tokenizer, std::string model_name)
    : order_(std::move(order)),
      tokenizer_(std::move(tokenizer)),
      model_name_(std::move(model_name)),
      id_(random_id(is_chat() ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)) {
  for (int64_t index = 0; index < order_->choices(); ++index) {
    const ReplyForm& form = order_->prompt_of(index).reply;
    choices_.push_back({detail::ReplySplitter(form.starts_as_thinking, form.offers_tools)});
  }
}

void Completion::add(Update update) {
  if (update.failure) std::rethrow_exception(update.failure);
  Choice& choice = choices_[update.choice];
  choice.has_news = true;
  if (!std::exchange(choice.has_begun, true) && order_->fields.echo) add_echo(choice, update);
  if (order_->fields.max_tokens == 0) {
    // The one token was only there to have the prompt fed.
    update.token.reset();
    update.text.clear();
    if (update.end) update.end->stopped = false;
  }
  add_text(choice, update);
  if (update.token) ++generated_tokens_;
  if (update.token && order_->fields.top_logprobs) choice.tokens.push_back(std::move(*update.token));
  if (!update.end) return;
  for (const std::string& warning : update.end->warnings) {
    if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(warning);
  }
  choice.end = std::move(update.end);
  ++finished_choices_;
}

void Completion::add_echo(Choice& choice, Update& first) const {
  const Prompt& prompt = order_->prompt_of(first.choice);
  choice.parts.content = prompt.text;
  if (!order_->fields.top_logprobs) return;
  choice.tokens = std::move(first.prompt);
  choice.tokens.insert(choice.tokens.begin(), {prompt.tokens().front(), NAN});
  // The tokens may start with a BOS or a space that the text lacks.
  choice.text_offset = detail::count_characters(prompt.text);
  for (const ScoredToken& token : choice.tokens)
    choice.text_offset -= detail::count_characters(tokenizer_.bytes_of(token.id));
}

void Completion::add_text(Choice& choice, const Update& update) const {
  if (!is_chat()) {
    choice.parts.content += update.text;
    return;
  }
  using Kind = detail::ReplyPiece::Kind;
  for (detail::ReplyPiece& piece : choice.splitter.push(update.text, /*more_may_come=*/!update.end)) {
    if (piece.kind == Kind::reasoning) choice.parts.reasoning += piece.text;
    if (piece.kind == Kind::content) choice.parts.content += piece.text;
    if (piece.kind == Kind::call) choice.parts.calls.push_back(std::move(piece.call));
  }
}

OrderedJson Completion::take_message(Choice& choice) const {
  const ReplyParts parts = std::exchange(choice.parts, {});
  const bool is_delta = order_->fields.stream;
  OrderedJson message = OrderedJson::object();
  const bool is_first = !std::exchange(choice.was_given_out, true);
  if (is_first) message["role"] = "assistant";
  if (is_first || !parts.content.empty()) message["content"] = parts.content;
  if (!is_delta && parts.content.empty() && !parts.calls.empty()) message["content"] = nullptr;
  if (!parts.reasoning.empty()) message["reasoning_content"] = parts.reasoning;
  Message& given = choice.given_out;
  given.content += parts.content;
  if (!parts.reasoning.empty()) given.reasoning = std::move(given.reasoning).value_or("") + parts.reasoning;
  for (const ToolCall& call : parts.calls) {
    if (!given.tool_calls.empty() && !order_->allows_parallel_calls) break;
    given.tool_calls.push_back({call.name, call.arguments, random_id("call_")});
    OrderedJson entry{{"id", given.tool_calls.back().id},
                      {"type", "function"},
                      {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (is_delta) entry["index"] = given.tool_calls.size() - 1;
    message["tool_calls"].push_back(std::move(entry));
  }
  return message;
}

std::optional<AnsweredChat> Completion::answered_chat() const {
  if (!is_chat() || choices_.size() > 1 || !is_finished() || choices_[0].has_news) return std::nullopt;
  return AnsweredChat{order_, choices_[0].given_out};
}

OrderedJson Completion::take_choice(int64_t index) {
  Choice& choice = choices_[index];
  choice.has_news = false;
  OrderedJson entry{{"index", index}};
  if (is_chat()) {
    entry[order_->fields.stream ? "delta" : "message"] = take_message(choice);
  } else {
    entry["text"] = std::exchange(choice.parts.content, "");
  }
  const std::vector<ScoredToken> tokens = std::exchange(choice.tokens, {});
  entry["logprobs"] = nullptr;
  if (order_->fields.top_logprobs)
    entry["logprobs"] =
        is_chat() ? chat_logprobs(tokenizer_, tokens) : completion_logprobs(tokenizer_, tokens, choice.text_offset);
  entry["finish_reason"] = nullptr;
  const char* const reason_if_stopped = choice.given_out.tool_calls.empty() ? "stop" : "tool_calls";
  if (choice.end) entry["finish_reason"] = choice.end->stopped ? reason_if_stopped : "length";
  return entry;
}

OrderedJson Completion::envelope(OrderedJson choices) const {
  const char* const chat_object = order_->fields.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", is_chat() ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_name_},
          {"choices", std::move(choices)}};
}

/// A prompt counts once, as its first answer had it.
OrderedJson Completion::usage() const {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  for (int64_t index = 0; index < order_->choices(); index += order_->fields.answers) {
    prompt_tokens += std::ssize(order_->prompt_of(index).tokens());
    cached_tokens += choices_[index].end ? choices_[index].end->cached_tokens : 0;
  }
  return {{"prompt_tokens", prompt_tokens},
          {"completion_tokens", generated_tokens_},
          {"total_tokens", prompt_tokens + generated_tokens_},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens}}}};
}

std::vector<OrderedJson> Completion::take_chunks() {
  std::vector<OrderedJson> chunks;
  for (int64_t index = 0; index < std::ssize(choices_); ++index) {
    if (choices_[index].has_news) chunks.push_back(envelope(OrderedJson::array({take_choice(index)})));
  }
  if (!is_finished() || chunks.empty()) return chunks;
  if (!warnings_.empty()) chunks.back()["warnings"] = warnings_;
  if (order_->fields.stream_usage) chunks.emplace_back(envelope(OrderedJson::array()))["usage"] = usage();
  return chunks;
}

OrderedJson Completion::take_whole() {
  OrderedJson choices = OrderedJson::array();
  for (int64_t index = 0; index < std::ssize(choices_); ++index) choices.push_back(take_choice(index));
  OrderedJson whole = envelope(std::move(choices));
  whole["usage"] = usage();
  if (!warnings_.empty()) whole["warnings"] = warnings_;
  return whole;
}

}  // namespace kvpress::server
