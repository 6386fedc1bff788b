#include "engine/sequence.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "session/chat_bounds.hpp"
#include "session/idle.hpp"
#include "session/rope_range.hpp"

namespace kvpress::detail {

Sequence::Sequence(const Model& model, GenerationRequest request, int64_t default_chunk)
    : model_(model),
      request_(std::move(request)),
      answer_{{std::move(request_.session)}},
      sampler_(request_.options),
      chunk_(request_.prefill_chunk.value_or(default_chunk)) {
  std::erase_if(request_.context, [](const ContextSpan& span) { return span.tokens.empty(); });
  if (request_.options.max_new_tokens == 0) request_.question.clear();
  const Schedule schedule = session().schedule();
  request_.options.protect_prompt = request_.options.protect_prompt && schedule.decoding;
  const bool may_spoil_question = schedule.decoding || session().is_quantized();
  request_.protect_question =
      request_.protect_question && may_spoil_question && !schedule.question && !request_.options.protect_prompt;
  check_request();
  is_finished_ = prompt_tokens_left() == 0;
  if (is_finished_) return;
  if (request_.tokenizer) text_.emplace(*request_.tokenizer, request_.options.stop, request_.reply);
  if (request_.options.repetition_penalty != 1) penalise_prompt();
  // What will be refused must not empty the session first, as the error would then count all its tokens as new.
  const bool may_fit = prompt_tokens_left() <= most_further_tokens(session());
  if (may_fit && (!request_.on_prompt || session().tokens_seen() == 0))
    put_first(choose_rope_range(session(), prompt_tokens_left()));
  chunk_ = fit_to_limits(session(), workload(request_.context));
  check_spans(session(), request_.context, chunk_, std::ssize(request_.question));

  const bool is_new = session().tokens_seen() == 0 && !session().options().record && !session().is_protecting();
  const bool is_all_context =
      std::ranges::count(request_.context, Phase::context, &ContextSpan::phase) == std::ssize(request_.context);
  if (is_new && !request_.context.empty() && is_all_context && !request_.on_prompt) {
    settings_ = PrefixStore::settings_of(session(), request_, chunk_);
    warnings_ = session().take_warnings();
  }
  if (const auto held = spans_to_feed_again(session())) {
    put_first(*held);
    fed_.spans = held->size();
    can_start_over_ = true;
  }
}

void Sequence::put_first(std::span<const FedTokens::Span> spans) {
  std::vector<ContextSpan> earlier;
  for (const FedTokens::Span& span : spans)
    earlier.push_back(
        {.tokens = span.tokens, .protect = span.protect, .opening_tokens = span.opening_tokens, .phase = span.phase()});
  request_.context.insert(request_.context.begin(), earlier.begin(), earlier.end());
}

void Sequence::penalise_prompt() {
  const auto note = [&](std::span<const TokenId> tokens) {
    for (const TokenId token : tokens) {
      // Any other is refused when it is fed.
      if (token >= 0 && token < model_.vocab_size()) sampler_.note(token);
    }
  };
  note(session().distinct_tokens());
  for (const ContextSpan& span : request_.context) note(span.tokens);
  note(request_.question);
}

void Sequence::check_request() const {
  request_.options.validate();
  if (session().model() != model_.info()) fail("the session was made for another model than {}", model_.info()->name);
  if (chunk_ < 0) fail("a prefill chunk cannot have {} tokens", chunk_);
  if (request_.reserved_tokens.value_or(0) < 0) fail("cannot reserve memory for {} tokens", *request_.reserved_tokens);
  if (std::min({request_.later.context, request_.later.question, request_.later.answer}) < 0)
    fail("room for an answer cannot be negative");
  if (!request_.options.stop.empty() && !request_.tokenizer) fail("stop strings need the request to have a tokenizer");
  if (request_.question.empty() && request_.options.max_new_tokens > 0)
    fail("generation needs at least one token to continue from");
  for (const TokenId token : request_.forced) {
    if (token < 0 || token >= model_.vocab_size()) fail("the forced token {} is outside the model's vocabulary", token);
  }
}

Workload Sequence::workload(std::span<const ContextSpan> spans) const {
  const int64_t new_tokens =
      std::min(request_.options.max_new_tokens - std::ssize(answer_.tokens), most_further_tokens(session()));
  Workload work{.chunk = chunk_,
                .new_tokens = std::min(new_tokens, request_.reserved_tokens.value_or(new_tokens)),
                .protects_prompt = request_.options.protect_prompt};
  if (request_.protect_question) {
    work.add_span(std::ssize(request_.question), /*is_protected=*/true);
  } else {
    work.question_tokens = std::ssize(request_.question);
  }
  work.add_span(request_.later.context, /*is_protected=*/false);
  work.question_tokens += request_.later.question;
  work.new_tokens += request_.later.answer;
  return with_spans(work, spans);
}

int64_t Sequence::prompt_tokens_left() const {
  return token_count(spans_left()) - fed_.further_tokens + std::ssize(request_.question) - question_tokens_fed_;
}

std::optional<PrefixStore::Hit> Sequence::find_prefix(PrefixStore& store) const {
  return settings_ ? store.find(*settings_, request_.context, fed_) : std::nullopt;
}

Scheduler::Demand Sequence::demand(PrefixStore& store) const {
  const std::optional<PrefixStore::Hit> hit = find_prefix(store);
  const Session& first = hit ? hit->session : session();
  const PrefixStore::Extent fed = hit ? hit->fed : fed_;
  Workload work = workload(std::span(request_.context).subspan(fed.spans));
  work.context_tokens -= fed.further_tokens;
  work.short_span_tokens = std::min(work.short_span_tokens, work.context_tokens);
  ExpectedPeak peak = expected_peak(first, work);
  const int64_t own_limit = first.options().cache_limit;
  if (own_limit > 0) peak.new_bytes = std::min(peak.new_bytes, own_limit - peak.resting_bytes);
  // Such a chat keeps to its limit, and lets go of the shared parts that it replaces.
  if (chat_bounds(first)) peak.copied_bytes = std::min(peak.copied_bytes, own_limit - peak.bytes());
  const int64_t prompt_tokens = work.protected_tokens + work.context_tokens + work.question_tokens;
  const bool may_start_over = starts_over_at(first.tokens_seen() + prompt_tokens + work.new_tokens);
  return {.own_bytes = std::max(peak.new_bytes + peak.copied_bytes, may_start_over ? bytes_to_start_over() : 0),
          .shared = first.shared_blocks(),
          .prompt_tokens = prompt_tokens};
}

bool Sequence::starts_over_at(int64_t length) const {
  return can_start_over_ && outgrows_range(session(), length) && !has_evicted_by_steps(session());
}

int64_t Sequence::bytes_to_start_over() const {
  Workload work = workload(request_.context);
  // The answer so far will be a part of the question.
  const int64_t prompt_tokens = work.protected_tokens + work.context_tokens + work.question_tokens;
  const int64_t answered = std::clamp<int64_t>(model_.info()->long_rope->after + 1 - prompt_tokens, 0, work.new_tokens);
  work.new_tokens -= answered;
  (request_.protect_question ? work.protected_tokens : work.question_tokens) += answered;
  const int64_t bytes = expected_peak(in_long_range(session()), work).bytes();
  const int64_t own_limit = session().options().cache_limit;
  return own_limit > 0 ? std::min(bytes, own_limit) : bytes;
}

void Sequence::start_over() {
  request_.question.insert(request_.question.end(), answer_.tokens.begin(), answer_.tokens.end());
  request_.closing_tokens += std::ssize(answer_.tokens);
  question_tokens_fed_ = std::ssize(request_.question);
  Session fresh = in_long_range(session());
  try {
    chunk_ = fit_to_limits(fresh, workload(request_.context));
  } catch (const OverCacheLimit&) {
    return cut_off("the cache limit");
  }
  if (grant_ && !grant_(bytes_to_start_over(), {})) return cut_off("the cache limit");
  answer_.session = std::move(fresh);
  set_grant(grant_);
  request_.on_prompt = {};
  request_.progress = {};
  settings_.reset();
  fed_.spans = 0;
  question_tokens_fed_ = 0;
}

bool Sequence::reserve_less() {
  if (request_.reserved_tokens.value_or(0) == 0) return false;
  *request_.reserved_tokens /= 2;
  return true;
}

void Sequence::take_prefix(PrefixStore& store) {
  if (std::optional<PrefixStore::Hit> hit = find_prefix(store)) go_on_from(std::move(*hit));
}

void Sequence::plan_load(PrefixStore& store, int64_t limit, Scheduler::Demand& demand) {
  to_load_.reset();
  if (!settings_ || !store.folder()) return;
  const std::optional<PrefixStore::Hit> hit = find_prefix(store);
  const size_t spans_in_memory = hit ? hit->fed.spans : 0;
  to_load_ = store.folder()->find({*settings_, request_.context}, spans_in_memory);
  if (!to_load_) return;
  // The file has its own copy of what the request would otherwise share.
  const int64_t shared_bytes = ByteLedger().cost(demand.shared);
  const int64_t own_bytes = std::max(demand.own_bytes + shared_bytes, to_load_->bytes);
  if (limit == 0 || own_bytes + shared_bytes <= limit) {
    demand.own_bytes = own_bytes;
    demand.prompt_tokens -= token_count(std::span(request_.context).first(to_load_->spans).subspan(spans_in_memory)) -
                            (hit ? hit->fed.further_tokens : 0);
  } else {
    to_load_.reset();
  }
}

bool Sequence::load_prefix(PrefixFolder& folder) {
  const std::optional<PrefixFolder::Found> found = std::exchange(to_load_, std::nullopt);
  if (!found) return false;
  const bool has_room = session().affords(found->bytes);
  was_denied_ = false;  // Feeding the prefix gives the same.
  if (!has_room) return false;
  std::optional<Session> loaded = folder.load(*found, {*settings_, request_.context}, session().press());
  if (!loaded) return false;
  go_on_from({std::move(*loaded), {found->spans}});
  return true;
}

void Sequence::go_on_from(PrefixStore::Hit hit) {
  session().go_on_from(std::move(hit.session));
  set_grant(grant_);
  const int64_t left_before = prompt_tokens_left();
  span_.reset();
  fed_ = hit.fed;
  answer_.cached_tokens += left_before - prompt_tokens_left();
  is_finished_ = prompt_tokens_left() == 0;
}

void Sequence::set_grant(Grant grant) {
  grant_ = std::move(grant);
  const auto ask = [this](int64_t total_bytes, std::span<const SharedBlock> blocks) {
    const bool is_granted = grant_(total_bytes, blocks);
    was_denied_ = was_denied_ || !is_granted;
    return is_granted;
  };
  session().set_grant(grant_ ? ask : Grant());
}

int64_t Sequence::cache_bytes() const { return session().bytes(); }
std::vector<SharedBlock> Sequence::blocks() const { return session().shared_blocks(); }

void Sequence::store_prefix(PrefixStore& store) const {
  const std::span<const ContextSpan> begun =
      std::span(request_.context).first(fed_.spans + (fed_.further_tokens > 0 ? 1 : 0));
  const int64_t unfed = fed_.further_tokens > 0 ? std::ssize(begun.back().tokens) - fed_.further_tokens : 0;
  if (!settings_ || !begun.back().is_stored || was_denied_) return;
  store.add(*settings_, begun, session(), unfed);
  if (request_.options.max_new_tokens > 0) store.note_asked(*settings_, begun);
}

Sequence::Advance Sequence::advance_prompt(PrefixStore& store, const Pause& pause) {
  // A request ahead of this one may have fed the same spans meanwhile.
  if (!span_ && !spans_left().empty()) take_prefix(store);
  if (is_finished_) return {};
  PassHooks hooks{pause};
  if (request_.on_prompt)
    hooks.on_logits = [&](const at::Tensor& logits) { request_.on_prompt(logits.log_softmax(1)); };
  if (spans_left().empty()) {
    if (settings_ && question_tokens_fed_ == 0) store.note_asked(*settings_, request_.context);
    return advance_question(hooks);
  }
  if (!span_) begin_span(pause);
  const int64_t tokens = span_->advance(session(), hooks);
  fed_.further_tokens += tokens;
  if (!span_->is_done()) return {.tokens = tokens, .sealed_span = span_->chunks_are_spans()};
  span_.reset();
  fed_.further_tokens = 0;
  ++fed_.spans;
  is_finished_ = prompt_tokens_left() == 0;
  return {.tokens = tokens, .sealed_span = true};
}

void Sequence::begin_span(const Pause& pause) {
  const ContextSpan& span = spans_left()[0];
  PrefillOptions options{.chunk = chunk_, .prompt = request_.prompt, .protect = span.protect};
  options.prompt.opening_tokens = span.opening_tokens;
  if (request_.progress) {
    const auto all = static_cast<double>(token_count(request_.context));
    options.progress = [this, all, left = static_cast<double>(token_count(spans_left())),
                        own = static_cast<double>(span.tokens.size())](double part) {
      request_.progress((all - left + part * own) / all);
    };
  }
  if (fed_.further_tokens > 0) {
    span_.emplace(model_, span.tokens, std::move(options), fed_.further_tokens);
    return;
  }
  if (span.protect && span.is_stored && has_waiting_turns(session()))
    model_.finish_context(session(), {}, request_.prompt, pause);
  session().seal();
  span_.emplace(model_, session(), span.tokens, std::move(options), span.phase, /*only_paces=*/!request_.prefill_chunk);
}

/// Prompts run alone, so that what shares the batch cannot change how their products are rounded.
Sequence::Advance Sequence::advance_question(const PassHooks& hooks) {
  const Stopwatch watch;
  const bool is_protected = request_.options.protect_prompt || request_.protect_question;
  if (is_protected && question_tokens_fed_ == 0) {
    if (request_.options.protect_prompt) session().protect_all();
    session().protect_next(std::ssize(request_.question));
  }
  const Schedule schedule = session().schedule();
  std::span<const TokenId> tokens = std::span(request_.question).subspan(question_tokens_fed_);
  Phase phase = Phase::question;
  if (schedule.question && request_.closing_tokens > 0 && request_.closing_tokens < std::ssize(request_.question)) {
    const int64_t asked = std::ssize(tokens) - request_.closing_tokens;
    if (asked > 0) tokens = tokens.first(asked);
    if (asked == 0) phase = Phase::generated;
  } else if (chunk_ > 0 && !schedule.question && (is_protected || !schedule.decoding)) {
    // To a press that acts on it, the whole question is one step.
    tokens = tokens.first(std::min(chunk_, std::ssize(tokens)));
  }
  const bool is_last = question_tokens_fed_ + std::ssize(tokens) == std::ssize(request_.question);
  const Logits needed = is_last ? Logits::last : Logits::none;
  const Pause pause = with_progress(hooks.pause, request_.progress, model_, question_tokens_fed_, std::ssize(tokens),
                                    std::ssize(request_.question));
  const Model::Feed feed{&session(), tokens, phase};
  const at::Tensor logits = hooks.on_logits ? Forward::in_blocks(model_, feed, pause, hooks.on_logits)
                                            : Forward::alone(model_, feed, needed, pause);
  question_tokens_fed_ += std::ssize(tokens);
  Advance advance{.tokens = std::ssize(tokens)};
  if (is_last) advance.token = accept(next_token(logits[-1], token_request().draw));
  answer_.question_seconds += watch.seconds();
  return advance;
}

std::optional<Model::Feed> Sequence::prepare_token() {
  // Beyond its reservation, an answer ends rather than go on otherwise than it would alone.
  bool has_room =
      !was_denied_ || std::ssize(answer_.tokens) < request_.reserved_tokens.value_or(request_.options.max_new_tokens);
  try {
    if (has_room) session().reserve_token();
  } catch (const OverCacheLimit&) {
    has_room = false;
  }
  if (has_room) return Model::Feed{&session(), std::span(answer_.tokens).last(1), Phase::generated};
  cut_off("the cache limit");
  return std::nullopt;
}

TokenRequest Sequence::token_request() {
  const size_t step = answer_.tokens.size();
  return {.draw = step < request_.forced.size() ? ops::Draw{.forced = request_.forced[step]} : sampler_.next_draw(),
          .wants_all_logprobs = static_cast<bool>(request_.on_token)};
}

Event Sequence::accept(const NextToken& next) {
  if (next.failure) std::rethrow_exception(next.failure);
  const GenerateOptions& options = request_.options;
  const TokenId token = next.token;
  sampler_.note(token);
  answer_.tokens.push_back(token);
  answer_.logprobs.push_back(next.logprob);
  Event event{.what = Event::Token{token, answer_.logprobs.back()}, .text = text_ ? text_->push(token) : ""};
  answer_.text += event.text;

  const bool is_stop_token = !options.ignore_stop_tokens && std::ranges::count(model_.stop_tokens(), token) > 0;
  answer_.stopped = is_stop_token || (text_ && text_->has_stopped());
  is_finished_ = answer_.stopped || std::ssize(answer_.tokens) == options.max_new_tokens;
  if (!is_finished_ && session().room() <= 0)
    cut_off(fmt::format("the model's maximum length of {} tokens", model_.info()->max_positions));
  if (!is_finished_ && starts_over_at(session().tokens_seen() + 1)) start_over();
  if (request_.on_token) request_.on_token(token, next.all_logprobs);
  return event;
}

void Sequence::cut_off(const std::string& reason) {
  session().warn("an answer is cut off at " + reason);
  is_finished_ = true;
}

void Sequence::cancel() {
  session().end_protection();
  answer_.cancelled = !is_finished_;
  is_finished_ = true;
}

Event Sequence::finish() {
  std::string rest = text_ ? text_->finish() : "";
  answer_.text += rest;
  answer_.stopped = answer_.stopped || (text_ && text_->has_stopped());
  for (const std::string& warning : warnings_) session().warn(warning);
  if (!answer_.tokens.empty() && !answer_.cancelled) warn_if_answer_untouched(session());
  set_grant({});
  return {.what = Event::Finished{std::move(answer_)}, .text = std::move(rest)};
}

}  // namespace kvpress::detail
