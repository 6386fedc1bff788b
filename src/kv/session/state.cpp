#include "session/state.hpp"

#include "core/fail.hpp"
#include "ops/cuda/ops.hpp"
#include "press/layer_parts.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::fail;
using detail::SessionLayer;

/// Stored scores go by their scorer's spec, which names its budget. `after` is `before` with another budget.
void rename_stored_scores(detail::LayerCache& cache, const BasePress& before, const BasePress& after) {
  using detail::LayerAccess;
  for (CachePart* const part : cache.parts()) part->rename_column(LayerAccess::spec(before), LayerAccess::spec(after));
  for (size_t i = 0; i < std::min(LayerAccess::inner(before).size(), LayerAccess::inner(after).size()); ++i)
    rename_stored_scores(cache, *LayerAccess::inner(before)[i], *LayerAccess::inner(after)[i]);
}

}  // namespace

Session::State::State(detail::SessionSettings chosen, std::optional<detail::Cursor> at)
    : settings(std::move(chosen)),
      cursor(at ? std::move(*at)
                : detail::Cursor{.fed = detail::FedTokens(/*keeps_spans=*/model().long_rope.has_value())}),
      meter([this] {
        int64_t bytes = 0;
        for (const SessionLayer& layer : layers) bytes += layer.cache.bytes();
        return bytes;
      }) {
  meter.set_limit(settings.options.cache_limit);
  layers.reserve(model().layers.size());
  for (const LayerInfo& layer : model().layers) {
    layers.emplace_back(std::ssize(layers), settings, cursor, remarks, meter);
    if (const char* const fault = ops::cuda::kernel_fault(layer.device)) {
      remarks.warn(fmt::format("{} cannot run kvpress's kernels ({}), so plain ATen calls do their work, more slowly",
                               layer.device.str(), fault));
    }
  }
}

const SessionLayer& Session::State::first_pressed_layer() const {
  return *std::ranges::find_if(layers, &SessionLayer::is_pressed);
}

void Session::State::set_budget(Budget budget) {
  const AnyPress before = settings.press;
  settings.set_press(before.with(budget));
  for (SessionLayer& layer : layers) rename_stored_scores(layer.cache, *before, *settings.press);
}

int64_t Session::State::room() const {
  // RoPE sees only distances, so what counts is how far back the oldest key lies.
  int64_t lowest = first_pressed_layer().cache.lowest_rope_position();
  for (auto layer = layers.begin(); lowest > 0 && layer != layers.end(); ++layer) {
    if (layer->is_pressed()) lowest = std::min(lowest, layer->cache.lowest_rope_position());
  }
  return model().max_positions - cursor.tokens_seen +
         std::clamp<int64_t>(detail::most_renumbered_tokens - model().max_positions, 0, lowest);
}

void Session::State::check_length(int64_t tokens, std::string_view what) const {
  if (tokens <= room()) return;
  fail("{} has {} tokens, but the model's maximum length is {}", what, model().max_positions - room() + tokens,
       model().max_positions);
}

void Session::State::check_room(detail::Intake intake) const {
  check_length(intake.tokens);
  const bool is_context = intake.phase == Phase::context;
  const bool is_within_context =
      cursor.announced.first < cursor.tokens_seen && cursor.tokens_seen < cursor.announced.end;
  if (cursor.is_protecting()) {
    if (cursor.after(intake) <= cursor.protect_until) return;
    fail("a step of {} tokens passes the end of a protected span, {} tokens on", intake.tokens,
         cursor.protect_until - cursor.tokens_seen);
  }
  if (cursor.status == detail::Status::unpressed) {
    if (!is_context || settings.traits.needs.every_token) check_between_spans("a further step");
  } else if (is_context && !is_within_context) {
    check_further_spans(1);
  }
}

void Session::State::prepare(detail::Intake intake) {
  const bool starts_span = intake.phase == Phase::context && settings.traits.needs_whole_context &&
                           !cursor.is_protecting() && cursor.status != detail::Status::unpressed;
  if (!starts_span && cursor.status != detail::Status::unpressed) cursor.waiting.clear();
  if (starts_span) seal(detail::Hold::pressed);
  expect_length(cursor.after(intake));
  // A longer step takes its room layer by layer, as each is compressed or trimmed before the next.
  if (intake.tokens == 1) {
    for (SessionLayer& layer : layers) layer.make_room(intake);
  }
  // A decoding press may copy a part, and running out of bytes by then would cost the whole answer.
  if (intake.phase == Phase::generated && settings.traits.schedule.decoding) require_room_to_copy_a_part();
}

void Session::State::require_room_to_copy_a_part() const {
  if (!meter.is_bounded()) return;
  int64_t largest = 0;
  for (const SessionLayer& layer : layers) largest = std::max(largest, layer.cache.largest_part_bytes());
  meter.require(largest);
}

void Session::State::expect_length(int64_t length) {
  if (!outgrows_range(length)) return;
  // A step cannot feed earlier tokens again, so the keys that are there turn to their new angles.
  require_room_to_copy_a_part();
  detail::Change change(cursor.status);
  for (SessionLayer& layer : layers) layer.turn_keys(model().long_rope->rope);
  cursor.long_range = true;
  cursor.fed.forget_spans();
  change.complete();
}

void Session::State::discard_cache() {
  meter.set_limit(0);
  meter.set_grant({});
  for (SessionLayer& layer : layers) layer.cache.clear();
}

std::vector<SharedBlock> Session::State::shared_blocks() const {
  std::vector<SharedBlock> blocks;
  for (const SessionLayer& layer : layers) layer.cache.add_shared_blocks(blocks);
  return blocks;
}

void Session::State::wait_for_devices() const {
  const std::vector<LayerInfo>& all = model().layers;
  for (size_t i = 0; i < all.size(); ++i) {
    if (i == 0 || all[i].device != all[i - 1].device) detail::wait_for(all[i].device);
  }
}

double Session::State::take_press_seconds() {
  double seconds = 0;
  for (SessionLayer& layer : layers) seconds += layer.press_watch.take_seconds();
  return seconds;
}

}  // namespace kvpress
