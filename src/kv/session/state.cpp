#include "session/state.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "ops/cuda/ops.hpp"
#include "press/layer_parts.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::fail;
using detail::most_renumbered_tokens;

/// Stored scores go by their scorer's spec, which names its budget. `after` is `before` with another budget.
void rename_stored_scores(detail::LayerCache& cache, const BasePress& before, const BasePress& after) {
  using detail::LayerAccess;
  for (CachePart* const part : cache.parts()) part->rename_column(LayerAccess::spec(before), LayerAccess::spec(after));
  for (size_t i = 0; i < std::min(LayerAccess::inner(before).size(), LayerAccess::inner(after).size()); ++i)
    rename_stored_scores(cache, *LayerAccess::inner(before)[i], *LayerAccess::inner(after)[i]);
}

void turn_keys(CachePart& part, const Rope& from, const Rope& to) {
  at::Tensor positions = part.packed(CachePart::positions);
  if (const size_t offsets = part.find_column(detail::rope_offset_column)) positions = positions + part.packed(offsets);
  const std::vector<int64_t> lengths = part.lengths();
  const at::Tensor keys = part.decode(CachePart::keys, part.packed(CachePart::keys), lengths);
  part.write_packed(CachePart::keys,
                    part.encode(CachePart::keys, to.shift(from.shift(keys, -positions), positions), lengths));
}

}  // namespace

Session::State::State(std::shared_ptr<const ModelInfo> info, const AnyPress& unbound, const SessionOptions& settings)
    : model(std::move(info)), options(settings), meter([this] {
        int64_t bytes = 0;
        for (const LayerState& layer : layers) bytes += layer.cache.bytes();
        return bytes;
      }) {
  if (!model || model->layers.empty() || model->head_dim < 1 || model->kv_heads < 1 || model->query_heads < 1 ||
      model->query_heads % model->kv_heads != 0) {
    fail("a ModelInfo needs layers, a head_dim, and query_heads that are a multiple of its kv_heads");
  }
  if (options.protected_tokens < 0) fail("cannot protect {} tokens", options.protected_tokens);
  if (options.cache_limit < 0) fail("a cache limit cannot be {} bytes", options.cache_limit);
  if (options.value_type && !(key_format().quantized() && value_format().quantized())) {
    fail("value_type needs keys and values that are both quantized, but they would be {} and {}",
         detail::name_of(cache_type().keys), detail::name_of(cache_type().values));
  }
  meter.set_limit(options.cache_limit);
  fed = detail::FedTokens(/*keeps_spans=*/model->long_rope.has_value());
  layers.reserve(model->layers.size());
  for (const LayerInfo& layer : model->layers) {
    layers.push_back({detail::LayerCache(model->kv_heads, format(), layer.device, meter)});
    press_watches.emplace_back(layer.device);
    has_full_layers = has_full_layers || layer.sliding_window == 0;
    if (const char* const fault = ops::cuda::kernel_fault(layer.device)) {
      warn(fmt::format("{} cannot run kvpress's kernels ({}), so plain ATen calls do their work, more slowly",
                       layer.device.str(), fault));
    }
  }
  set_press(unbound);
}

void Session::State::set_press(const AnyPress& unbound) {
  press = unbound.bound_to(model);
  traits = detail::traits_of(press);
}

void Session::State::set_budget(Budget budget) {
  const AnyPress before = press;
  set_press(press.with(budget));
  for (LayerState& layer : layers) rename_stored_scores(layer.cache, *before, *press);
}

detail::CacheType Session::State::cache_type() const {
  const RowType keys = options.cache_type.value_or(ops::row_type(model->dtype));
  return {keys, options.value_type.value_or(keys)};
}

RowFormat Session::State::key_format() const { return {cache_type().keys, model->head_dim}; }
RowFormat Session::State::value_format() const { return {cache_type().values, model->head_dim}; }

RowFormat Session::State::format() const {
  return key_format().quantized() ? RowFormat{ops::row_type(model->dtype), model->head_dim} : key_format();
}

bool Session::State::is_pressed(int64_t layer) const {
  return !has_full_layers || model->layers[layer].sliding_window == 0;
}

const detail::LayerCache& Session::State::first_pressed_cache() const {
  int64_t layer = 0;
  while (!is_pressed(layer)) ++layer;
  return layers[layer].cache;
}

int64_t Session::State::largest_part_bytes() const {
  int64_t largest = 0;
  for (const LayerState& layer : layers) largest = std::max(largest, layer.cache.largest_part_bytes());
  return largest;
}

int64_t Session::State::room() const {
  // RoPE sees only distances, so what counts is how far back the oldest key lies.
  int64_t lowest = first_pressed_cache().lowest_rope_position();
  for (int64_t layer = 0; lowest > 0 && layer < std::ssize(layers); ++layer) {
    if (is_pressed(layer)) lowest = std::min(lowest, layers[layer].cache.lowest_rope_position());
  }
  return model->max_positions - tokens_seen +
         std::clamp<int64_t>(most_renumbered_tokens - model->max_positions, 0, lowest);
}

void Session::State::check_length(int64_t tokens, std::string_view what) const {
  if (tokens <= room()) return;
  fail("{} has {} tokens, but the model's maximum length is {}", what, model->max_positions - room() + tokens,
       model->max_positions);
}

void Session::State::check_room(int64_t tokens, Phase phase) const {
  check_length(tokens);
  if (is_protecting()) {
    if (tokens > protect_until - tokens_seen)
      fail("a step of {} tokens passes the end of a protected span, {} tokens on", tokens, protect_until - tokens_seen);
  } else if (status == detail::Status::unpressed) {
    if (phase != Phase::context || traits.needs.every_token) check_between_spans("a further step");
  } else if (phase == Phase::context && !(announced.first < tokens_seen && tokens_seen < announced.end)) {
    check_further_span();
  }
}

void Session::State::prepare(int64_t tokens, Phase phase) {
  const bool starts_span =
      phase == Phase::context && traits.needs_whole_context && !is_protecting() && status != detail::Status::unpressed;
  if (starts_span) seal(detail::Hold::pressed);
  expect_length(tokens_seen + tokens);
  // A longer step takes its room layer by layer, as each is compressed or trimmed before the next.
  for (int64_t layer = 0; tokens == 1 && layer < std::ssize(layers); ++layer) make_room(layer, tokens, phase);
  // A decoding press may copy a part, and running out of bytes by then would cost the whole answer.
  if (phase == Phase::generated && traits.schedule.decoding && meter.is_bounded()) meter.require(largest_part_bytes());
}

void Session::State::expect_length(int64_t length) {
  if (!outgrows_range(length)) return;
  // A step cannot feed earlier tokens again, so the keys that are there turn to their new angles.
  meter.require(largest_part_bytes());
  detail::Change change(status);
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    detail::LayerCache& cache = layers[layer].cache;
    for (CachePart* const part : cache.parts()) turn_keys(*part, rope(layer), model->long_rope->rope);
    cache.set_progress({.until = cache.progress().until});  // Later keys get a calibration of their own.
  }
  long_range = true;
  fed.forget_spans();
  change.complete();
}

void Session::State::discard_cache() {
  meter.set_limit(0);
  meter.set_grant({});
  for (size_t i = 0; i < layers.size(); ++i)
    layers[i].cache = detail::LayerCache(model->kv_heads, format(), model->layers[i].device, meter);
}

void Session::State::warn(const std::string& message) {
  if (std::ranges::count(warnings, message) == 0) warnings.push_back(message);
}

void Session::State::wait_for_devices() const {
  const std::vector<LayerInfo>& all = model->layers;
  for (size_t i = 0; i < all.size(); ++i) {
    if (i == 0 || all[i].device != all[i - 1].device) detail::wait_for(all[i].device);
  }
}

double Session::State::take_press_seconds() {
  double seconds = 0;
  for (detail::DeviceStopwatch& watch : press_watches) seconds += watch.take_seconds();
  return seconds;
}

}  // namespace kvpress
