#include "session/step_stages.hpp"

#include <kvpress/press/batch.hpp>

#include "core/fail.hpp"
#include "press/batch_scores.hpp"
#include "press/layer_parts.hpp"

namespace kvpress::detail {
namespace {

void move_cursor(StepMember& member) {
  Cursor& cursor = member.state->cursor;
  const bool was_protected = cursor.is_protecting();
  if (!member.ids.empty()) cursor.fed.add(member.ids, member.intake.phase, was_protected);
  cursor.tokens_seen += member.intake.tokens;
  if (was_protected && !cursor.is_protecting()) member.state->seal(Hold::fixed);
  if (!was_protected && member.intake.phase == Phase::context && member.state->settings.traits.schedule.whole_context) {
    member.change.end_as(Status::unpressed);
  } else {
    member.change.complete();
  }
}

}  // namespace

void StepStage::check_turn(int64_t layer) const {
  if (layer == layers_done_ && layer < batch_.layers()) return;
  fail("a step takes each of {} layers once and in order, but got layer {} after {}", batch_.layers(), layer,
       layers_done_);
}

/// Members whose presses have one spec, and act on this layer together.
struct PressingStage::PressGroup {
  const BatchedPress* press;
  std::vector<StepMember*> members;
  std::vector<Layer> layers;
};

PressingStage::PressingStage(StepBatch& batch) : StepStage(batch), work_(batch.members().size()) {
  for (StepMember& member : batch.members())
    member.needs_precise_angles = member.next_position() > batch.model().max_positions;
}

void PressingStage::on_behalf_of(StepMember& member, c10::function_ref<void()> work) {
  if (member.failure) return;
  try {
    work();
  } catch (...) {
    if (batch_.members().size() == 1) throw;
    member.failure = std::current_exception();
  }
}

void PressingStage::before_attention(int64_t layer) {
  for (StepMember& member : batch_.members()) {
    if (member.intake.tokens > 1) on_behalf_of(member, [&] { member.layer(layer).make_room(member.intake); });
    if (member.failure) member.state->discard_cache();
  }
}

void PressingStage::after_attention(int64_t layer, BatchActivations& activations) {
  bool any_pressed = false;
  for (const StepMember& member : batch_.members()) {
    member.layer(layer).note_queries(member.intake.phase, activations.of(member).queries);
    any_pressed = any_pressed || member.layer(layer).presses(member.intake);
  }
  DeviceStopwatch& batch_watch = batch_.members()[0].layer(layer).press_watch;
  if (any_pressed) batch_watch.start();
  // A CPU has no launches to save, and promises that a sequence's bits do not depend on its batch.
  if (any_pressed && batch_.model().layers[layer].device.is_cuda()) {
    for (PressGroup& group : press_groups(layer, activations)) press_together(layer, group);
  }
  for (StepMember& member : batch_.members()) {
    SessionLayer& own = member.layer(layer);
    const bool has_acted = std::exchange(work_of(member).is_done_together, false);
    const Stopwatch watch;
    on_behalf_of(member, [&] {
      if (!has_acted) own.press(member.intake, activations.of(member));
      own.after_press(member.intake, activations.of(member));
    });
    if (own.presses(member.intake)) work_of(member).seconds += watch.seconds();
  }
  if (any_pressed) batch_watch.stop();
  ++layers_done_;
}

std::vector<PressingStage::PressGroup> PressingStage::press_groups(int64_t layer, BatchActivations& activations) {
  std::vector<PressGroup> groups;
  const auto spec_of = [](const BatchedPress* press) -> const std::string& {
    return LayerAccess::spec(dynamic_cast<const BasePress&>(*press));
  };
  for (StepMember& member : batch_.members()) {
    SessionLayer& own = member.layer(layer);
    const BatchedPress* const press = member.state->settings.traits.batched;
    const bool generates = member.intake.tokens == 1 && member.intake.phase == Phase::generated;
    if (press == nullptr || !generates || !own.presses(member.intake)) continue;
    on_behalf_of(member, [&] {
      Layer opened = own.open(member.intake, activations.of(member));
      const auto [scorer, is_stored] = press->batch_scoring();
      if ((is_stored && !has_stored_scores(opened, *scorer)) || !press->joins_batch(opened)) return;
      if (scorer == nullptr) own.as_press([&] { member.state->settings.press->observe(opened); });
      auto group = std::ranges::find_if(groups, [&](const PressGroup& known) {
        return known.press == press || spec_of(known.press) == spec_of(press);
      });
      if (group == groups.end()) group = groups.insert(group, {press});
      group->members.push_back(&member);
      group->layers.push_back(std::move(opened));
    });
  }
  return groups;
}

void PressingStage::press_together(int64_t layer, PressGroup& group) {
  const Stopwatch watch;
  const BatchedPress::Scoring scoring = group.press->batch_scoring();
  at::Tensor scores;
  try {
    if (scoring.scorer != nullptr) scores = score_newest_together(group.layers, *scoring.scorer);
  } catch (const std::exception&) {
    return;  // Each member then goes alone, which shows whose fault it is.
  }
  // What fails from here on is no one sequence's fault, so it costs them all.
  StepMember& first = *group.members[0];
  on_behalf_of(first, [&] {
    first.layer(layer).as_press([&] {
      if (scoring.is_stored) store_scores_together(group.layers, *scoring.scorer, scores);
      group.press->act_on_batch(group.layers, scores);
    });
  });
  const double seconds_of_each = watch.seconds() / static_cast<double>(group.members.size());
  for (StepMember* const member : group.members) {
    member->failure = first.failure;
    work_of(*member).is_done_together = true;
    work_of(*member).seconds += seconds_of_each;
  }
}

at::Tensor PressingStage::commit(const at::Tensor& result) {
  at::Tensor on_host = settle_edits(result);
  count_press_time();
  for (StepMember& member : batch_.members()) {
    on_behalf_of(member, [&] { move_cursor(member); });
    if (member.failure) member.change.end_as(Status::failed);
  }
  return on_host;
}

/// Reads the outcomes of the edits that only the device knows, together with `result`, which it returns.
at::Tensor PressingStage::settle_edits(const at::Tensor& result) {
  std::vector<std::pair<StepMember*, SessionLayer*>> waiting;
  std::vector<at::Tensor> outcomes;
  for (StepMember& member : batch_.members()) {
    for (SessionLayer& layer : member.state->layers) {
      const std::vector<at::Tensor> pending = layer.cache.tail().pending();
      if (!pending.empty()) waiting.emplace_back(&member, &layer);
      outcomes.insert(outcomes.end(), pending.begin(), pending.end());
    }
  }
  const std::pair<at::Tensor, at::Tensor> on_host = batch_.read(std::move(outcomes), result);
  const int64_t* next = waiting.empty() ? nullptr : on_host.first.const_data_ptr<int64_t>();
  for (const std::pair<StepMember*, SessionLayer*>& edit : waiting) {
    SessionLayer& layer = *edit.second;
    const std::span outcome(next, 1 + layer.heads());
    next += outcome.size();
    on_behalf_of(*edit.first, [&] {
      layer.cache.tail().settle(outcome);
      layer.trim_to_window(edit.first->intake);
    });
  }
  return on_host.second;
}

/// Timing each sequence on a GPU would cost more than many presses do, so they share the batch's time as on the host.
void PressingStage::count_press_time() {
  const double on_devices = batch_.members()[0].state->take_press_seconds();
  double on_host = 0;
  for (const PressWork& work : work_) on_host += work.seconds;
  if (on_host == 0) return;
  for (const StepMember& member : batch_.members())
    member.state->compress_seconds += on_devices * work_of(member).seconds / on_host;
}

void DeferringStage::check_turn(int64_t layer) const {
  if (layer < 0 || layer >= batch_.layers() || layers_done_ > 0) StepStage::check_turn(layer);
}

void DeferringStage::catch_up(const Activations& all) {
  BatchActivations activations(batch_, all);
  PressingStage::after_attention(layers_done_, activations);
}

void WatchingStage::before_attention(int64_t layer) {
  for (const StepMember& member : batch_.members()) member.layer(layer).cache.refreeze();
}

void WatchingStage::after_attention(int64_t layer, BatchActivations& activations) {
  watch_(layer, activations.all());
  ++layers_done_;
}

at::Tensor WatchingStage::commit(const at::Tensor& result) {
  at::Tensor on_host = batch_.read({}, result).second;
  for (StepMember& member : batch_.members()) {
    member.state->cursor.tokens_seen += member.intake.tokens;
    member.change.complete();
  }
  return on_host;
}

}  // namespace kvpress::detail
