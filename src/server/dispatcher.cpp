#include "server/dispatcher.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "server/errors.hpp"

namespace kvpress::server {
namespace {

constexpr double seconds_until_idle = 1;

/// From `logprobs`: [vocab].
std::vector<ScoredToken> likeliest_in(const at::Tensor& logprobs, int64_t count) {
  if (count == 0) return {};
  const auto [values, ids] = logprobs.topk(std::min(count, logprobs.size(0)));
  std::vector<ScoredToken> best;
  for (int64_t i = 0; i < values.size(0); ++i)
    best.push_back({static_cast<TokenId>(ids.const_data_ptr<int64_t>()[i]), values.const_data_ptr<float>()[i]});
  return best;
}

}  // namespace

/// Where one answer's events go. Once it is submitted, only the engine's thread uses it.
struct Dispatcher::Recipient {
  Recipient(std::shared_ptr<Mailbox> box, int64_t index, const GenerationRequest& request)
      : mailbox(std::move(box)), choice(index) {
    for (const ContextSpan& span : request.context) prompt.insert(prompt.end(), span.tokens.begin(), span.tokens.end());
    prompt.insert(prompt.end(), request.question.begin(), request.question.end());
  }

  /// `logprobs` ([tokens, vocab]) follow the next of the prompt's tokens.
  void score_prompt(const at::Tensor& logprobs, int64_t likeliest_count) {
    for (int64_t row = 0; row < logprobs.size(0) && scored_prompt.size() + 1 < prompt.size(); ++row) {
      const TokenId token = prompt[scored_prompt.size() + 1];
      const at::Tensor own = logprobs[row];
      scored_prompt.push_back({token, own.const_data_ptr<float>()[token], likeliest_in(own, likeliest_count)});
    }
  }

  std::shared_ptr<Mailbox> mailbox;
  int64_t choice;
  std::vector<TokenId> prompt;
  std::vector<ScoredToken> scored_prompt;
  std::deque<std::vector<ScoredToken>> likeliest;  ///< For the tokens whose events are yet to come
  detail::Stopwatch watch;
  std::optional<double> last_token_seconds;
};

Dispatcher::Ticket::Ticket(Dispatcher& dispatcher) : dispatcher_(dispatcher) {
  const std::scoped_lock lock(dispatcher_.mutex_);
  ++dispatcher_.tickets_;
}

Dispatcher::Ticket::~Ticket() {
  cancel_.request_stop();
  const std::scoped_lock lock(dispatcher_.mutex_);
  --dispatcher_.tickets_;
}

Dispatcher::Dispatcher(const Model& model, const ServerOptions& options, const OrderReader& orders, Metrics& metrics)
    : options_(options), orders_(orders), metrics_(metrics), engine_(model, options.engine) {}

void Dispatcher::check_room(int64_t answers) const {
  const std::scoped_lock lock(mutex_);
  check_room_locked(answers);
}

void Dispatcher::check_room_locked(int64_t answers) const {
  if (has_failed_ || options_.should_stop()) throw ApiError::shutting_down();
  if (answers > capacity())
    throw ApiError(400, fmt::format("a request may ask for {} answers, but this one asks for {}", capacity(), answers),
                   "", "n");
  if (std::ssize(recipients_) + answers > capacity()) throw ApiError(429, "the queue is full; try again", "queue_full");
}

void Dispatcher::submit(const Ticket& ticket, std::vector<GenerationRequest> choices, Scoring scoring) {
  const std::scoped_lock lock(mutex_);
  check_room_locked(std::ssize(choices));
  changed_.notify_one();
  for (int64_t index = 0; GenerationRequest& request : choices) {
    const auto recipient = std::make_shared<Recipient>(ticket.mailbox_, index++, request);
    request.options.cancel = ticket.cancel_.get_token();
    if (scoring.prompt)
      request.on_prompt = [=](const at::Tensor& logprobs) { recipient->score_prompt(logprobs, scoring.likeliest); };
    if (scoring.likeliest > 0) {
      request.on_token = [=](TokenId /*token*/, const at::Tensor& logprobs) {
        recipient->likeliest.push_back(likeliest_in(logprobs, scoring.likeliest));
      };
    }
    recipients_.emplace(engine_.submit(std::move(request)), recipient);
  }
}

void Dispatcher::expect_next_turn(AnsweredChat chat) {
  const std::scoped_lock lock(mutex_);
  next_turns_.add(std::move(chat));
}

void Dispatcher::deliver(Event event) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Recipient> recipient = recipients_.at(event.request);
  if (!std::holds_alternative<Event::Token>(event.what)) recipients_.erase(event.request);
  lock.unlock();

  const double seconds = recipient->watch.seconds();
  Update update{.choice = recipient->choice, .text = std::move(event.text)};
  if (const auto* const token = std::get_if<Event::Token>(&event.what)) {
    update.prompt = std::exchange(recipient->scored_prompt, {});
    update.token = {token->id, token->logprob};
    if (!recipient->likeliest.empty()) {
      update.token->likeliest = std::move(recipient->likeliest.front());
      recipient->likeliest.pop_front();
    }
    metrics_.note_token(!recipient->last_token_seconds, seconds - recipient->last_token_seconds.value_or(0));
    recipient->last_token_seconds = seconds;
  } else if (const auto* const finished = std::get_if<Event::Finished>(&event.what)) {
    const Answer& answer = finished->answer;
    update.end = {answer.stopped, answer.cached_tokens, answer.session.warnings()};
    metrics_.note_answer(std::ssize(recipient->prompt), answer, seconds);
  } else {
    update.failure = std::get<Event::Failed>(event.what).error;
  }
  recipient->mailbox->post(std::move(update));
}

/// An engine fails requests one by one. Should it fail as a whole, no connection may go on waiting for it.
void Dispatcher::step(const std::function<void(Event)>& on_event) {
  try {
    engine_.step(on_event);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    has_failed_ = true;
    for (const auto& [id, recipient] : recipients_) recipient->mailbox->post({.failure = std::current_exception()});
    throw;
  }
}

void Dispatcher::work_ahead(AnsweredChat chat) {
  std::optional<GenerationRequest> request = orders_.request_ahead(*chat.order, chat.reply);
  if (!request) return;
  std::stop_source giving_way;
  const auto must_give_way = [&] {
    const std::scoped_lock lock(mutex_);
    if (!recipients_.empty() || options_.should_stop()) giving_way.request_stop();
    return giving_way.stop_requested();
  };
  request->options.cancel = giving_way.get_token();
  // A cancel waits for the end of a chunk. The chunks that are done stay in the store either way.
  request->progress = [&](double /*done*/) {
    if (must_give_way()) throw Error("a request has come");
  };
  RequestId id = 0;
  try {
    id = engine_.submit(std::move(*request));
  } catch (const Error&) {  // The chat has become too long.
    return;
  }
  for (bool has_ended = false; !has_ended;) {
    must_give_way();
    step([&](Event event) {
      if (event.request != id) return deliver(std::move(event));
      has_ended = true;
      if (std::holds_alternative<Event::Finished>(event.what) && !giving_way.stop_requested())
        metrics_.note_turn_ahead();
    });
  }
  const std::scoped_lock lock(mutex_);
  if (giving_way.stop_requested()) next_turns_.put_back(std::move(chat));
}

void Dispatcher::run() {
  detail::Stopwatch since_work;
  bool has_told_of_idling = false;
  for (std::unique_lock lock(mutex_); !options_.should_stop() || tickets_ > 0 || !recipients_.empty(); lock.lock()) {
    changed_.wait_for(lock, std::chrono::milliseconds(100), [&] { return !recipients_.empty(); });
    while (recipients_.empty() && !next_turns_.empty() && !options_.should_stop()) {
      AnsweredChat chat = next_turns_.take();
      lock.unlock();
      work_ahead(std::move(chat));
      has_told_of_idling = false;
      lock.lock();
    }
    const bool has_work = !recipients_.empty();
    lock.unlock();
    if (has_work) {
      step(std::bind_front(&Dispatcher::deliver, this));
      since_work = {};
      has_told_of_idling = false;
    } else if (!has_told_of_idling && since_work.seconds() > seconds_until_idle) {
      options_.on_idle();
      has_told_of_idling = true;
    }
  }
  engine_.save_prefixes();
}

}  // namespace kvpress::server
