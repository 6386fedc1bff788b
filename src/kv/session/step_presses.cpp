#include <kvpress/press/detail/batch.hpp>

#include "press/batch_scores.hpp"
#include "press/layer_parts.hpp"
#include "session/step_run.hpp"

namespace kvpress {

/// Members whose presses have one spec, and act on this layer together.
struct Step::Run::PressGroup {
  const detail::BatchedPress* press;
  std::vector<Member*> members;
  std::vector<Layer> layers;
};

std::vector<Step::Run::PressGroup> Step::Run::press_groups(int64_t layer, const ByMember& activations) {
  std::vector<PressGroup> groups;
  const auto spec_of = [](const detail::BatchedPress* press) -> const std::string& {
    return detail::LayerAccess::spec(dynamic_cast<const BasePress&>(*press));
  };
  for (size_t i = 0; i < members_.size(); ++i) {
    Member& member = members_[i];
    Session::State& state = *member.state;
    const detail::BatchedPress* const press = state.settings.traits.batched;
    if (press == nullptr || member.tokens != 1 || member.phase != Phase::generated) continue;
    if (!member.layer(layer).presses(member.phase)) continue;
    on_behalf_of(member, [&] {
      Layer opened = member.layer(layer).open(member.intake(), activations[i]);
      const auto [scorer, is_stored] = press->batch_scoring();
      if ((is_stored && !detail::has_stored_scores(opened, *scorer)) || !press->joins_batch(opened)) return;
      if (scorer == nullptr) member.layer(layer).as_press([&] { state.settings.press->observe(opened); });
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

void Step::Run::press_together(int64_t layer, PressGroup& group) {
  const detail::Stopwatch watch;
  const detail::BatchedPress::Scoring scoring = group.press->batch_scoring();
  at::Tensor scores;
  try {
    if (scoring.scorer != nullptr) scores = detail::score_newest_together(group.layers, *scoring.scorer);
  } catch (const std::exception&) {
    return;  // Each member then goes alone, which shows whose fault it is.
  }
  // What fails from here on is no one sequence's fault, so it costs them all.
  Member& first = *group.members[0];
  on_behalf_of(first, [&] {
    first.layer(layer).as_press([&] {
      if (scoring.is_stored) detail::store_scores_together(group.layers, *scoring.scorer, scores);
      group.press->act_on_batch(group.layers, scores);
    });
  });
  const double seconds_of_each = watch.seconds() / static_cast<double>(group.members.size());
  for (Member* const member : group.members) {
    member->failure = first.failure;
    member->press_has_acted = true;
    member->press_seconds += seconds_of_each;
  }
}

void Step::Run::press_layer(int64_t layer, const ByMember& activations) {
  const auto is_pressed = [&](const Member& member) { return member.layer(layer).presses(member.phase); };
  const bool any_pressed = std::ranges::any_of(members_, is_pressed);
  detail::DeviceStopwatch& batch_watch = members_[0].layer(layer).press_watch;
  if (any_pressed) batch_watch.start();
  // A CPU has no launches to save, and promises that a sequence's bits do not depend on its batch.
  if (any_pressed && model().layers[layer].device.is_cuda()) {
    for (PressGroup& group : press_groups(layer, activations)) press_together(layer, group);
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    Member& member = members_[i];
    const detail::Stopwatch watch;
    on_behalf_of(member, [&] {
      if (!member.press_has_acted) member.layer(layer).press(member.intake(), activations[i]);
      member.layer(layer).after_press(member.intake(), activations[i]);
    });
    member.press_has_acted = false;
    if (is_pressed(member)) member.press_seconds += watch.seconds();
  }
  if (any_pressed) batch_watch.stop();
}

/// Timing each sequence on a GPU would cost more than many presses do, so they share the batch's time as on the host.
void Step::Run::count_press_time() {
  const double on_devices = members_[0].state->take_press_seconds();
  double on_host = 0;
  for (const Member& member : members_) on_host += member.press_seconds;
  if (on_host == 0) return;
  for (const Member& member : members_) member.state->compress_seconds += on_devices * member.press_seconds / on_host;
}

}  // namespace kvpress
