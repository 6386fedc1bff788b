#include "server/exchange.hpp"

#include <fmt/format.h>

namespace kvpress::server {
namespace {

std::string stream_event(const OrderedJson& data) { return "data: " + detail::dump(data) + "\n\n"; }

}  // namespace

Exchange::Exchange(Dispatcher& dispatcher, Completion completion, std::function<bool()> client_has_left,
                   const detail::Notify& log)
    : dispatcher_(dispatcher),
      ticket_(dispatcher),
      completion_(std::move(completion)),
      client_has_left_(std::move(client_has_left)),
      log_(log) {}

Exchange::~Exchange() {
  if (std::optional<AnsweredChat> chat = completion_.answered_chat()) dispatcher_.expect_next_turn(std::move(*chat));
  if (!first_news_seconds_) return;
  const OrderedJson usage = completion_.usage();
  log_(fmt::format("{} {} prompt tokens ({} cached) with {}: the first after {:.2f} s, all after {:.2f} s",
                   completion_.is_finished() ? "answered" : "broke off answering", usage["prompt_tokens"].dump(),
                   usage["prompt_tokens_details"]["cached_tokens"].dump(), usage["completion_tokens"].dump(),
                   *first_news_seconds_, watch_.seconds()));
}

HttpReply Exchange::reply(std::vector<GenerationRequest> choices) {
  const AnswerFields& fields = completion_.order().fields;
  dispatcher_.submit(ticket_, std::move(choices),
                     {.likeliest = fields.top_logprobs.value_or(0), .prompt = fields.echo && fields.top_logprobs});
  wait_for_news();
  if (fields.stream) {
    return {.content_type = "text/event-stream",
            // The second keeps nginx from holding the events back.
            .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
            .next_piece = [self = shared_from_this()] { return self->next_events(); }};
  }
  while (!completion_.is_finished()) wait_for_news();
  return {.body = detail::dump(completion_.take_whole())};
}

void Exchange::wait_for_news() {
  std::vector<Update> updates;
  while (updates.empty()) {
    if (client_has_left_()) throw ApiError(499, "the client has closed the connection");
    updates = ticket_.mailbox().take(std::chrono::milliseconds(200));
  }
  for (Update& update : updates) completion_.add(std::move(update));
  if (!first_news_seconds_) first_news_seconds_ = watch_.seconds();
  has_unsent_news_ = true;
}

std::optional<std::string> Exchange::next_events() {
  if (has_ended_stream_) return std::nullopt;
  std::string events;
  try {
    if (!has_unsent_news_) wait_for_news();
    has_unsent_news_ = false;
    for (const OrderedJson& chunk : completion_.take_chunks()) events += stream_event(chunk);
    has_ended_stream_ = completion_.is_finished();
  } catch (...) {
    events = stream_event(ApiError::from(std::current_exception()).json());
    has_ended_stream_ = true;
  }
  return has_ended_stream_ ? events + "data: [DONE]\n\n" : events;
}

}  // namespace kvpress::server
