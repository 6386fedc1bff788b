#include "press/traits.hpp"

#include "press/layer_parts.hpp"

namespace kvpress::detail {
namespace {

/// The outermost budget among the presses that act in `phase`. Of several side by side, a count goes before a ratio.
std::optional<Budget> budget_in(const BasePress& press, bool Schedule::* phase) {
  if (!(press.schedule().*phase)) return std::nullopt;
  std::optional<Budget> found = press.target();
  if (found) return found;
  for (const BasePress* const inner : LayerAccess::inner(press)) {
    const std::optional<Budget> own = budget_in(*inner, phase);
    if (own && (!found || own->as_count())) found = own;
  }
  return found;
}

void include_inner_schedules(const BasePress& press, Schedule& whole) {
  for (const BasePress* const inner : LayerAccess::inner(press)) {
    const Schedule own = inner->schedule();
    whole.revisits = whole.revisits || own.revisits;
    whole.closes_gaps = whole.closes_gaps || own.closes_gaps;
    whole.interval = std::max(whole.interval, own.interval);
    whole.shrink = std::max(whole.shrink, own.shrink);
    whole.most_working_tokens = own.working_copies > 0 ? own.most_working_tokens : whole.most_working_tokens;
    whole.working_copies = std::max(whole.working_copies, own.working_copies);
    include_inner_schedules(*inner, whole);
  }
}

}  // namespace

int64_t revision_of(const BasePress& press) {
  int64_t sum = press.revision();
  for (const BasePress* const inner : LayerAccess::inner(press)) sum += revision_of(*inner);
  return sum;
}

PressTraits traits_of(const AnyPress& press) {
  if (!press) return {};
  PressTraits traits{.schedule = press->schedule(),
                     .needs = press->needs(),
                     .needs_whole_context = press->needs_whole_context(),
                     .context_budget = budget_in(*press, &Schedule::context),
                     .decoding_budget = budget_in(*press, &Schedule::decoding),
                     .batched = press->batched()};
  include_inner_schedules(*press, traits.schedule);
  return traits;
}

}  // namespace kvpress::detail
