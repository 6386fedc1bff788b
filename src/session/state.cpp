#include "session/state.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::LayerCache;

at::Tensor last_rows(const at::Tensor& rows, int64_t count) {
  return count > 0 && rows.defined() ? rows.slice(0, -count).clone(at::MemoryFormat::Contiguous) : at::Tensor();
}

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

Layer Session::State::open_layer(int64_t layer, int64_t next_position, Phase phase, Activations activations) {
  return {{&layers[layer].cache, &layers[layer].press_state, &warnings, model.get(), &rope(layer), layer, next_position,
           options.protected_tokens, options.seed, needs},
          phase,
          std::move(activations)};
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
        .queries = last_rows(activations.queries, options.record->queries),
        .hidden_states = last_rows(activations.hidden_states, options.record->hidden_states > 0 ? tokens : 0),
        .output_projection = activations.output_projection};
  }
  if (presses(layer, phase)) {
    Layer opened = open_layer(layer, next_position, phase, activations);
    try {
      press->observe(opened);
      if (phase != Phase::context || schedule.context) press->after_attention(opened);
    } catch (const c10::Error& error) {
      const std::string_view reason = error.what_without_backtrace();
      fail<Error>("{} failed in layer {}: {}", press->press_name(), layer, reason.substr(0, reason.find('\n')));
    }
    // Memory must be back before the next layer of a long context takes its own.
    if (phase == Phase::context) own.cache.settle();
  }
  const bool press_still_to_come = phase == Phase::context && (schedule.whole_context || options.record);
  if (!is_pressed(layer) || !press_still_to_come) trim_to_window(layer);
}

void Session::State::trim_to_window(int64_t layer) {
  const int64_t window = model->layers[layer].sliding_window;
  // Presses count on protected entries and on their own tail being there.
  const bool press_needs_all = is_pressed(layer) && press && (schedule.decoding || options.protected_tokens > 0);
  if (window > 0 && !press_needs_all) layers[layer].cache.keep_newest(window - 1);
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
