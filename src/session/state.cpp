#include "session/state.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::LayerCache;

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

at::Tensor copy_of(const at::Tensor& rows) { return rows.defined() ? rows.clone(at::MemoryFormat::Contiguous) : rows; }

}  // namespace

Session::State::State(std::shared_ptr<const ModelInfo> info, const AnyPress& unbound, const SessionOptions& settings)
    : model(std::move(info)), options(settings) {
  if (!model || model->layers.empty() || model->head_dim < 1 || model->kv_heads < 1 || model->query_heads < 1 ||
      model->query_heads % model->kv_heads != 0) {
    fail("a ModelInfo needs layers, a head_dim, and query_heads that are a multiple of its kv_heads");
  }
  if (options.protected_tokens < 0) fail("cannot protect {} tokens", options.protected_tokens);
  const RowFormat format{options.cache_type.value_or(ops::row_type(model->dtype)), model->head_dim};
  for (const LayerInfo& layer : model->layers) {
    layers.push_back({LayerCache(model->kv_heads, format, layer.device)});
    press_watches.emplace_back(layer.device);
    has_full_layers = has_full_layers || layer.sliding_window == 0;
  }
  set_press(unbound);
}

void Session::State::set_press(const AnyPress& unbound) {
  press = unbound.bound_to(model);
  schedule = press ? press->schedule() : Schedule{.context = false};
  needs = press ? press->needs() : Needs{};
}

bool Session::State::is_pressed(int64_t layer) const {
  return !has_full_layers || model->layers[layer].sliding_window == 0;
}

bool Session::State::acts_in(Phase phase) const {
  // A decoding press watches the context too, to take note of its entries.
  if (phase == Phase::context) return static_cast<bool>(press);
  return schedule.decoding || (schedule.question && phase == Phase::question);
}

bool Session::State::presses(int64_t layer, Phase phase) const {
  return mode == Mode::pressing && is_pressed(layer) && acts_in(phase);
}

Layer Session::State::open_layer(int64_t layer, int64_t next_position, Phase phase, const Activations& activations) {
  const detail::LayerParts parts{.cache = &layers[layer].cache,
                                 .state = &layers[layer].press_state,
                                 .warnings = &warnings,
                                 .model = model.get(),
                                 .rope = &rope(layer),
                                 .index = layer,
                                 .next_position = next_position,
                                 .protected_tokens = options.protected_tokens,
                                 .seed = options.seed,
                                 .needs = needs,
                                 .protected_gone = layers[layer].protected_gone};
  return {parts, phase, as_declared(activations, needs)};
}

void Session::State::check_room(int64_t tokens, Phase phase) const {
  if (mode != Mode::pressing) return;
  if (tokens > model->max_positions - tokens_seen) {
    fail("the input has {} tokens, but the model's maximum length is {}", tokens_seen + tokens, model->max_positions);
  }
  if (phase != Phase::context && context_unfinished) {
    fail("{} acts on the whole context, so call Session::finish_context() first", press->press_name());
  }
  if (phase == Phase::context && tokens_seen > 0 && needs.every_token) {
    fail("{} needs the whole context in one step", press->press_name());
  }
}

void Session::State::expect_length(int64_t length) {
  if (!model->long_rope || long_range || length <= model->long_rope->after || mode != Mode::pressing) return;
  // Evicted tokens cannot be fed again, so the keys that are there turn to their new angles.
  for (int64_t index = 0; index < std::ssize(layers); ++index) {
    LayerCache& cache = layers[index].cache;
    at::Tensor positions = cache.packed(LayerCache::positions);
    if (const size_t offsets = cache.find_column(detail::rope_offset_column))
      positions = positions + cache.packed(offsets);
    const at::Tensor keys = ops::decode_rows(cache.packed(LayerCache::keys), cache.format());
    const at::Tensor turned = model->long_rope->rope.shift(rope(index).shift(keys, -positions), positions);
    cache.write_packed(LayerCache::keys, ops::encode_rows(turned, cache.format()));
  }
  long_range = true;
}

void Session::State::after_attention(int64_t layer, int64_t next_position, Phase phase,
                                     const Activations& activations) {
  LayerState& own = layers[layer];
  const int64_t tokens = next_position - tokens_seen;
  if (mode == Mode::probing) {
    if (is_pressed(layer)) (*probe_visitor)(open_layer(layer, next_position, phase, activations));
    return own.cache.drop_newest(tokens);
  }
  if (options.record && tokens_seen == 0) {
    own.recorded = {
        .queries = copy_of(last_rows(activations.queries, options.record->step_queries())),
        .hidden_states = copy_of(last_rows(activations.hidden_states, options.record->hidden_states > 0 ? tokens : 0)),
        .output_projection = activations.output_projection};
  }
  if (presses(layer, phase)) {
    Layer opened = open_layer(layer, next_position, phase, activations);
    const size_t warnings_before = warnings.size();
    try {
      press->observe(opened);
      if (phase != Phase::context || schedule.context) press->after_attention(opened);
    } catch (const c10::Error& error) {
      const std::string_view reason = error.what_without_backtrace();
      fail<Error>("{} failed in layer {}: {}", press->press_name(), layer, reason.substr(0, reason.find('\n')));
    }
    press_has_warned = press_has_warned || warnings.size() > warnings_before;
    // Memory must be back before the next layer of a long context takes its own.
    if (phase == Phase::context) own.cache.settle();
  }
  const bool press_still_to_come = phase == Phase::context && (schedule.whole_context || options.record);
  if (is_pressed(layer) && press_still_to_come) return;
  // Trimming would have to wait for an edit that is pending, so Step::finish() does it then.
  if (own.cache.pending().empty()) trim_to_window(layer, next_position, phase);
}

void Session::State::trim_to_window(int64_t layer, int64_t next_position, Phase phase) {
  const int64_t first_visible = model->layers[layer].first_visible(next_position);
  if (first_visible == 0) return;
  LayerState& own = layers[layer];
  // Protected tokens lead every head alike, and presses must know how many are left.
  const int64_t protected_expired = std::min(options.protected_tokens, first_visible);
  if (protected_expired > own.protected_gone) own.cache.drop_oldest(protected_expired - own.protected_gone);
  own.protected_gone = protected_expired;

  const bool may_have_gaps = press && is_pressed(layer) && own.cache.unbroken_tail() < next_position - first_visible;
  if (may_have_gaps && (phase != Phase::generated || next_position % exact_trim_interval == 0)) {
    own.cache.drop_before(first_visible);
  } else {
    own.cache.keep_newest(next_position - first_visible);
  }
}

void Session::State::warn(const std::string& message) {
  if (std::ranges::count(warnings, message) == 0) warnings.push_back(message);
}

void Session::State::count_bytes(int64_t layer) {
  LayerState& own = layers[layer];
  const int64_t others = bytes - own.counted_bytes;
  peak_bytes = std::max(peak_bytes, others + own.cache.take_peak_bytes());
  own.counted_bytes = own.cache.bytes();
  bytes = others + own.counted_bytes;
}

void Session::State::wait_for_devices() const {
  for (size_t i = 0; i < layers.size(); ++i) {
    if (i == 0 || layers[i].cache.device() != layers[i - 1].cache.device()) detail::wait_for(layers[i].cache.device());
  }
}

double Session::State::take_press_seconds() {
  double seconds = 0;
  for (detail::DeviceStopwatch& watch : press_watches) seconds += watch.take_seconds();
  return seconds;
}

}  // namespace kvpress
