#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "session/idle.hpp"
#include "session/session_runner.hpp"
#include "session/state.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::Hold;
using detail::Status;

void press_whole_context(Session& session, Session::State& state, std::span<const TokenId> tokens,
                         const Session::Forward& forward, const PromptInfo& prompt) {
  const int64_t fed = state.first_pressed_cache().tail().coverage().tokens;
  if (std::ssize(tokens) != fed) fail("the context has {} tokens, not {}", fed, tokens.size());
  state.wait_for_devices();
  const detail::Stopwatch watch;
  detail::Change change(state.status);
  const size_t warnings_before = state.warnings.size();
  detail::SessionRunner runner(session, state, tokens, forward, prompt);
  state.press->after_context(runner);
  state.press_has_warned = state.press_has_warned || state.warnings.size() > warnings_before;
  for (int64_t layer = 0; layer < std::ssize(state.layers); ++layer) {
    state.layers[layer].cache.tail().settle();
    state.trim_to_window(layer, state.tokens_seen, Phase::context);
  }
  state.wait_for_devices();
  change.end_as(Status::ready);
  state.compress_seconds += watch.seconds();
}

/// Gives the tokens that SessionOptions::protected_tokens covers a part of their own, so that only the open span ever
/// starts with any.
void set_leading_tokens_apart(Session::State::LayerState& layer, int64_t protected_end) {
  const auto leads = [&](const detail::SealedPart& part) {
    return part.hold == Hold::open && part.rows.coverage().first < protected_end;
  };
  if (std::ranges::any_of(layer.cache.sealed(), leads)) layer.cache.reopen(Hold::open, 0);
  detail::CachePart& tail = layer.cache.tail();
  if (tail.coverage().tokens == 0 || tail.coverage().first >= protected_end) return;
  const int64_t count = protected_end - std::max(tail.coverage().first, layer.trimmed_to);
  layer.cache.add_sealed(tail.split_front(protected_end, count), Hold::fixed);
}

}  // namespace

void Session::State::check_between_spans(std::string_view action) const {
  if (status == Status::unpressed)
    fail("{} acts on the whole context, so call Session::finish_context() before {}", press->press_name(), action);
  if (is_protecting()) fail("{} tokens of a protected span must be fed before {}", protect_until - tokens_seen, action);
}

void Session::State::check_further_span() const {
  if (!traits.counts_one_span()) return;
  if (first_pressed_cache().unfixed_tokens() <= 0 || tokens_seen <= options.protected_tokens) return;
  detail::refuse_budget_over_spans(press);
}

void Session::State::seal(Hold hold) {
  detail::Change change(status);
  for (LayerState& layer : layers) {
    if (hold == Hold::pressed) set_leading_tokens_apart(layer, std::min(options.protected_tokens, tokens_seen));
    layer.cache.raise_holds(std::min(hold, Hold::pressed));
    layer.cache.seal(hold);
  }
  change.complete();
}

void Session::State::end_protection() {
  if (!is_protecting()) return;
  protect_until = tokens_seen;
  seal(Hold::fixed);
}

bool Session::State::seals_after(int64_t tokens, Phase phase) const {
  if (is_protecting()) return tokens_seen + tokens == protect_until;
  if (phase != Phase::context || options.record || tokens_seen >= announced.end) return false;
  return traits.needs_whole_context || tokens_seen + tokens == announced.end;
}

void Session::announce_context(int64_t tokens, int64_t chunk) {
  State& state = usable();
  // Each chunk then makes room for the next.
  const bool may_pass_maximum = state.traits.schedule.closes_gaps && chunk > 0 && !state.is_protecting();
  state.announced = {};
  state.check_room(may_pass_maximum ? std::min(tokens, chunk) : tokens, Phase::context);
  if (chunk > 0 && state.press && !state.traits.schedule.context && !state.is_protecting()) {
    state.warn(fmt::format("{} leaves the context whole, so chunks do not bound it", state.press->press_name()));
  }
  const detail::NoAutograd no_autograd;
  state.expect_length(state.tokens_seen + tokens);
  state.announced = {std::max(state.tokens_seen, state.options.protected_tokens), state.tokens_seen + tokens};
}

void Session::finish_context(std::span<const TokenId> tokens, const Forward& forward, const PromptInfo& prompt) {
  State& state = usable();
  if (state.is_protecting()) state.check_between_spans("the context is finished");
  const detail::NoAutograd no_autograd;
  if (state.status == Status::unpressed) {
    press_whole_context(*this, state, tokens, forward, prompt);
    detail::Change change(state.status);
    for (int64_t layer = 0; layer < std::ssize(state.layers); ++layer) state.round_context(layer, state.tokens_seen);
    change.complete();
  }
  if (state.tokens_seen >= state.announced.end && state.tokens_seen > state.protect_until)
    detail::warn_if_context_untouched(*this);
  if (state.options.record) return;
  state.seal(Hold::open);
  state.wait_for_devices();  // Whoever times a prefill must not leave a copy to be charged to the next step.
}

void Session::seal() {
  State& state = usable();
  state.check_between_spans("it is sealed");
  const detail::NoAutograd no_autograd;
  state.seal(Hold::pressed);
}

void Session::protect_next(int64_t tokens) {
  State& state = usable();
  state.check_between_spans("another span");
  if (tokens < 0) fail("cannot protect {} tokens", tokens);
  state.check_length(tokens);
  const detail::NoAutograd no_autograd;
  state.seal(Hold::pressed);
  state.protect_until = state.tokens_seen + tokens;
}

void Session::protect_all() {
  State& state = usable();
  state.check_between_spans("it is protected");
  const detail::NoAutograd no_autograd;
  for (State::LayerState& layer : state.layers) layer.cache.raise_holds(Hold::fixed);
  state.seal(Hold::fixed);
}

}  // namespace kvpress
