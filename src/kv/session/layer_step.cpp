#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "press/layer_parts.hpp"
#include "session/rounding_schedule.hpp"
#include "session/state.hpp"

namespace kvpress {
namespace {

/// Finding a pressed head's expired entries costs a GPU a wait, so generation does it only once in this many tokens.
constexpr int64_t exact_trim_interval = 32;

at::Tensor last_rows(const at::Tensor& rows, int64_t count) {
  if (count <= 0 || !rows.defined()) return {};
  return count < rows.size(0) ? rows.slice(0, -count) : rows;
}

/// So that what a press does cannot depend on what happens to be at hand.
Activations as_declared(const Activations& all, const Needs& needs) {
  return {.queries = last_rows(all.queries, needs.step_queries()),
          .keys = all.keys,
          .values = all.values,
          .hidden_states = last_rows(all.hidden_states, needs.step_hidden_states()),
          .output_projection = needs.output_projection ? all.output_projection : at::Tensor()};
}

Activations recording_of(const Activations& all, const Needs& wanted) {
  const auto copy_of = [](const at::Tensor& rows) {
    return rows.defined() ? rows.clone(at::MemoryFormat::Contiguous) : rows;
  };
  return {.queries = copy_of(last_rows(all.queries, wanted.step_queries())),
          .hidden_states = copy_of(last_rows(all.hidden_states, wanted.hidden_states > 0 ? Needs::all : 0)),
          .output_projection = all.output_projection};
}

detail::ChunkShare share_of_chunk(const Session::State& state, const detail::Coverage& chunk) {
  const int64_t first = state.announced.first;
  const int64_t total = state.announced.end - first;
  const bool is_whole = chunk.first <= first && chunk.end >= state.announced.end;
  if (!state.traits.counts_one_span() || is_whole || total <= 0 || chunk.first >= state.announced.end) return {};
  const auto place = [&](int64_t position) { return std::clamp<int64_t>(position - first, 0, total); };
  return {.begin = place(chunk.first), .end = place(chunk.end), .total = total};
}

}  // namespace

bool Session::State::presses(int64_t layer, Phase phase) const {
  if (!press || !is_pressed(layer) || is_protecting()) return false;
  // A decoding press watches the context too, to take note of its entries.
  return phase == Phase::context || traits.schedule.decoding || (traits.schedule.question && phase == Phase::question);
}

void Session::State::make_room(int64_t layer, int64_t tokens, Phase phase) {
  detail::LayerCache& cache = layers[layer].cache;
  if (is_protecting() && model->layers[layer].sliding_window == 0) {
    // Nothing of the span will go, so it takes its exact room at once.
    cache.tail().expect_more(false);
    return cache.tail().reserve(protect_until - tokens_seen);
  }
  cache.tail().expect_more(!seals_after(tokens, phase));
  if (presses(layer, phase) && (phase != Phase::context || traits.schedule.context)) {
    const bool edits_earlier_spans = phase != Phase::context || traits.bounds_all_spans();
    cache.reopen(edits_earlier_spans ? detail::Hold::pressed : detail::Hold::open, tokens);
  }
  cache.tail().reserve(tokens);
}

Layer Session::State::open_layer(int64_t layer, int64_t next_position, Phase phase,
                                 const std::optional<Activations>& activations) {
  LayerState& own = layers[layer];
  const detail::Coverage& tail = own.cache.tail().coverage();
  const int64_t protected_end = std::min(options.protected_tokens, next_position);
  auto parts = std::make_shared<const detail::LayerParts>(detail::LayerParts{
      .cache = &own.cache,
      .state = &own.press_state,
      .warnings = &warnings,
      .model = model.get(),
      .rope = &rope(layer),
      .index = layer,
      .next_position = next_position,
      .protected_end = protected_end,
      .protected_entries = std::max<int64_t>(0, protected_end - std::max(tail.first, own.trimmed_to)),
      .share = phase == Phase::context ? share_of_chunk(*this, tail) : detail::ChunkShare(),
      .seed = options.seed,
      .needs = traits.needs,
      .is_chat = is_chat});
  if (!activations) return {std::move(parts), phase, Activations()};
  Activations declared = as_declared(*activations, traits.needs);
  if (const auto& unpack = model->layers[layer].output_projection; unpack && traits.needs.output_projection) {
    const std::shared_ptr<const at::Tensor> unpacked = unpack();
    if (traits.schedule.decoding) own.output_projection = unpacked;
    declared.output_projection = *unpacked;
  }
  return {std::move(parts), phase, std::move(declared)};
}

void Session::State::as_press(int64_t layer, c10::function_ref<void()> work) {
  const size_t warnings_before = warnings.size();
  try {
    work();
  } catch (const c10::Error& error) {
    const std::string_view reason = error.what_without_backtrace();
    detail::fail<Error>("{} failed in layer {}: {}", press->press_name(), layer, reason.substr(0, reason.find('\n')));
  }
  press_has_warned = press_has_warned || warnings.size() > warnings_before;
}

void Session::State::press_layer(int64_t layer, int64_t next_position, Phase phase, const Activations& activations) {
  if (!presses(layer, phase)) return;
  Layer opened = open_layer(layer, next_position, phase, activations);
  as_press(layer, [&] {
    press->observe(opened);
    if (phase != Phase::context || traits.schedule.context) press->after_attention(opened);
  });
}

void Session::State::after_press(int64_t layer, int64_t next_position, Phase phase, const Activations& activations) {
  LayerState& own = layers[layer];
  if (options.record && tokens_seen == 0) own.recorded = recording_of(activations, *options.record);
  if (presses(layer, phase)) {
    // Memory must be back before the next layer of a long context takes its own.
    if (phase == Phase::context) own.cache.tail().settle();
    own.cache.refreeze();
  }
  const bool press_still_to_come =
      phase == Phase::context && !is_protecting() && (traits.schedule.whole_context || options.record);
  if (is_pressed(layer) && press_still_to_come) return;
  const std::optional<detail::RoundingRun> run = due_run(layer, next_position, phase);
  if (run) own.cache.tail().settle();
  // Trimming would have to wait for an edit that is pending, so Step::finish() does it then.
  if (own.cache.tail().pending().empty()) trim_to_window(layer, next_position, phase);
  if (run) own.cache.round(*run);
}

void Session::State::trim_to_window(int64_t layer, int64_t next_position, Phase phase) {
  const int64_t first_visible = model->layers[layer].first_visible(next_position);
  if (first_visible == 0) return;
  LayerState& own = layers[layer];
  const auto protects_expired = [&](const detail::SealedPart& part) {
    return part.hold == detail::Hold::fixed && part.rows.coverage().first < first_visible;
  };
  if (!has_full_layers && layer == 0 && std::ranges::any_of(own.cache.sealed(), protects_expired))
    warn(
        "protected text, such as a system prompt, has left the model's sliding window, so the model no longer sees it");
  own.cache.drop_sealed_before(first_visible);
  detail::CachePart& tail = own.cache.tail();
  // Protected tokens lead every head alike, and presses must know how many are left.
  const int64_t protected_expired = std::min(options.protected_tokens, first_visible);
  const int64_t newly_expired = protected_expired - std::max(own.trimmed_to, tail.coverage().first);
  if (newly_expired > 0) tail.drop_oldest(newly_expired);
  own.trimmed_to = protected_expired;
  if (tail.coverage().first >= first_visible) return;

  const bool may_have_gaps = tail.coverage().unbroken_tail < next_position - first_visible;
  // Exact sinks lie apart from the newest entries, so no count finds them.
  const bool drops_sink = first_visible <= detail::exact_sinks && !own.cache.rounded().empty();
  if (may_have_gaps && (phase != Phase::generated || next_position % exact_trim_interval == 0 || drops_sink)) {
    tail.drop_before(first_visible);
  } else {
    tail.keep_newest(next_position - first_visible);
  }
}

}  // namespace kvpress
