#include <algorithm>
#include <kvpress/engine/detail/scheduler.hpp>
#include <limits>

namespace kvpress::detail {

int64_t Scheduler::reserved_with(const Demand& demand) const {
  return reserved_bytes() + demand.own_bytes + shared_.cost(demand.shared);
}

void Scheduler::reserve(const Demand& demand) {
  own_bytes_ += demand.own_bytes;
  shared_.add(demand.shared);
}

void Scheduler::release(const Demand& demand) {
  own_bytes_ -= demand.own_bytes;
  shared_.remove(demand.shared);
}

void Scheduler::remove(Id request) {
  const auto found = std::ranges::find(running_, request, &Running::id);
  if (found == running_.end()) {
    std::erase(waiting_, request);
    return;
  }
  release(found->demand);
  running_.erase(found);
}

void Scheduler::lower_demand(Id request, Demand demand) {
  Demand& current = std::ranges::find(running_, request, &Running::id)->demand;
  const int64_t before = reserved_bytes();
  release(current);
  if (reserved_with(demand) <= before) current = std::move(demand);
  reserve(current);
}

int64_t Scheduler::Running::own_part(int64_t total_bytes, std::span<const SharedBlock> blocks) const {
  ByteLedger declared;
  declared.add(demand.shared);
  const int64_t still_shared = ByteLedger().cost(blocks) - declared.cost(blocks);
  return total_bytes - still_shared;
}

bool Scheduler::cover(Id request, int64_t total_bytes, std::span<const SharedBlock> blocks) {
  Running& running = *std::ranges::find(running_, request, &Running::id);
  const int64_t own = running.own_part(total_bytes, blocks);
  const int64_t lacking = std::max<int64_t>(0, own - running.demand.own_bytes);
  if (lacking > 0 && limits_.bytes > 0 && reserved_bytes() + lacking > limits_.bytes) return false;
  running.demand.own_bytes += lacking;
  own_bytes_ += lacking;
  running.held_bytes = std::max(running.held_bytes, own);
  return true;
}

void Scheduler::set_held(Id request, int64_t total_bytes, std::span<const SharedBlock> blocks) {
  Running& running = *std::ranges::find(running_, request, &Running::id);
  running.held_bytes = running.own_part(total_bytes, blocks);
}

int64_t Scheduler::held_bytes() const {
  int64_t total = shared_.bytes();
  for (const Running& running : running_) total += running.held_bytes;
  return total;
}

void Scheduler::set_prompt_tokens_left(Id request, int64_t tokens) {
  std::ranges::find(running_, request, &Running::id)->demand.prompt_tokens = tokens;
}

void Scheduler::admit(const std::function<Demand(Id)>& demand_of, Plan& plan) {
  for (; !waiting_.empty() && running() < limits_.requests; waiting_.pop_front()) {
    const Id next = waiting_.front();
    Demand demand = demand_of(next);
    if (limits_.bytes > 0 && demand.total_bytes() > limits_.bytes) {
      plan.too_large.push_back(next);
      continue;
    }
    if (limits_.bytes > 0 && reserved_with(demand) > limits_.bytes) return;
    reserve(demand);
    running_.push_back({next, std::move(demand)});
    plan.admitted.push_back(next);
  }
}

Scheduler::Plan Scheduler::plan(const std::function<Demand(Id)>& demand_of) {
  Plan plan;
  admit(demand_of, plan);
  // The oldest prompt always moves on. Half of the step is open to later ones that it can complete, so that a short
  // question does not wait for a long document.
  const int64_t step_tokens = limits_.prefill_tokens > 0 ? limits_.prefill_tokens : std::numeric_limits<int64_t>::max();
  int64_t open_tokens = 0;
  for (const auto& [id, demand, held_bytes] : running_) {
    const int64_t left = demand.prompt_tokens;
    if (left == 0) {
      plan.decode.push_back(id);
    } else if (plan.prefill.empty()) {
      plan.prefill.push_back({id, std::min(left, step_tokens)});
      open_tokens = std::max(step_tokens - left, step_tokens / 2);
    } else if (left <= open_tokens) {
      plan.prefill.push_back({id, left});
      open_tokens -= left;
    }
  }
  return plan;
}

}  // namespace kvpress::detail
