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
using detail::SessionLayer;
using detail::Status;

void press_whole_context(const std::shared_ptr<Session::State>& shared, std::span<const TokenId> tokens,
                         const detail::SessionRunner::Hooks& hooks, PromptInfo prompt) {
  Session::State& state = *shared;
  // The context may begin within the leading span, which the press does not see.
  const int64_t first = state.cursor.tokens_seen - std::ssize(tokens);
  const int64_t leading = std::clamp<int64_t>(state.settings.options.protected_tokens - first, 0, std::ssize(tokens));
  const detail::Coverage& tail = state.first_pressed_layer().cache.tail().coverage();
  const int64_t waited = std::ssize(state.cursor.waiting);
  const int64_t fed = std::clamp<int64_t>(tail.end - state.settings.options.protected_tokens, 0, tail.tokens) - waited;
  if (first < 0 || std::ssize(tokens) - leading != fed)
    fail("the context has {} tokens, not {}", first < 0 ? fed : fed + leading, tokens.size());
  prompt.opening_tokens = waited > 0 ? 0 : std::max<int64_t>(0, prompt.opening_tokens - leading);
  if (leading > 0) prompt.earlier.clear();
  state.wait_for_devices();
  const detail::Stopwatch watch;
  detail::Change change(state.cursor.status);
  const size_t warnings_before = state.remarks.warnings.size();
  if (fed + waited > 0) detail::SessionRunner(shared, tokens.subspan(leading), hooks, prompt).press();
  state.remarks.press_has_warned = state.remarks.press_has_warned || state.remarks.warnings.size() > warnings_before;
  for (SessionLayer& layer : state.layers) {
    layer.cache.tail().settle();
    layer.trim_to_window();
  }
  state.wait_for_devices();
  change.end_as(Status::ready);
  state.compress_seconds += watch.seconds();
}

}  // namespace

void Session::State::check_between_spans(std::string_view action) const {
  if (cursor.status == Status::unpressed) {
    fail("{} acts on the whole context, so call Session::finish_context() before {}", settings.press->press_name(),
         action);
  }
  if (cursor.is_protecting())
    fail("{} tokens of a protected span must be fed before {}", cursor.protect_until - cursor.tokens_seen, action);
}

void Session::State::check_further_spans(int64_t count) const {
  if (count == 0 || !settings.traits.counts_one_span()) return;
  const bool has_span =
      first_pressed_layer().cache.unfixed_tokens() > 0 && cursor.tokens_seen > settings.options.protected_tokens;
  if (has_span || count > 1) {
    fail(
        "a budget bounds all documents and turns together, but {} judges each only once, while it is whole, and cannot "
        "evict from an earlier one; give it a compression ratio",
        settings.press->press_name());
  }
}

void Session::State::seal(Hold hold) {
  if (hold == Hold::fixed) cursor.waiting.clear();
  if (!cursor.waiting.empty()) hold = Hold::open;
  detail::Change change(cursor.status);
  for (SessionLayer& layer : layers) layer.seal(hold);
  change.complete();
}

void Session::announce_context(int64_t tokens, int64_t chunk) {
  State& state = usable();
  // Each chunk then makes room for the next.
  const bool may_pass_maximum =
      state.settings.traits.schedule.closes_gaps && chunk > 0 && !state.cursor.is_protecting();
  state.cursor.announced = {};
  state.check_room({may_pass_maximum ? std::min(tokens, chunk) : tokens, Phase::context});
  if (chunk > 0 && state.settings.press && !state.settings.traits.schedule.context && !state.cursor.is_protecting()) {
    state.remarks.warn(
        fmt::format("{} leaves the context whole, so chunks do not bound it", state.settings.press->press_name()));
  }
  const detail::NoAutograd no_autograd;
  state.expect_length(state.cursor.tokens_seen + tokens);
  state.cursor.announced = {std::max(state.cursor.tokens_seen, state.settings.options.protected_tokens),
                            state.cursor.tokens_seen + tokens};
}

void Session::finish_context(std::span<const TokenId> tokens, const Forward& forward, const PromptInfo& prompt,
                             const Pause& pause) {
  State& state = usable();
  if (state.cursor.is_protecting()) state.check_between_spans("the context is finished");
  const detail::NoAutograd no_autograd;
  const bool ends_waiting = tokens.empty() && state.cursor.status == Status::ready && !state.cursor.waiting.empty();
  if (ends_waiting) {
    detail::Change change(state.cursor.status);
    for (SessionLayer& layer : state.layers) {
      if (layer.is_pressed()) layer.cache.reopen(Hold::open, 0);
    }
    change.complete();
  }
  if (state.cursor.status == Status::unpressed || ends_waiting) {
    press_whole_context(state_, tokens, {forward, pause}, prompt);
    detail::Change change(state.cursor.status);
    for (SessionLayer& layer : state.layers) layer.round_context();
    change.complete();
  }
  if (state.cursor.tokens_seen >= state.cursor.announced.end && state.cursor.tokens_seen > state.cursor.protect_until)
    detail::warn_if_context_untouched(*this);
  if (state.settings.options.record) return;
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
  state.cursor.protect_until = state.cursor.tokens_seen + tokens;
}

void Session::end_protection() {
  State& state = usable();
  if (!state.cursor.is_protecting()) return;
  const detail::NoAutograd no_autograd;
  state.cursor.protect_until = state.cursor.tokens_seen;
  state.seal(Hold::fixed);
}

void Session::protect_all() {
  State& state = usable();
  state.check_between_spans("it is protected");
  const detail::NoAutograd no_autograd;
  for (SessionLayer& layer : state.layers) layer.cache.raise_holds(Hold::fixed);
  state.seal(Hold::fixed);
}

}  // namespace kvpress
