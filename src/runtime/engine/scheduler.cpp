#include <algorithm>
#include <kvpress/engine/detail/scheduler.hpp>
#include <limits>
#include <optional>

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
    std::erase_if(waiting_, [&](const Waiting& waiting) { return waiting.id == request; });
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

void Scheduler::release_unused(Demand& demand, std::span<const SharedBlock> blocks) {
  ByteLedger used;
  used.add(blocks);
  shared_.remove(demand.shared);
  std::erase_if(demand.shared, [&](const SharedBlock& block) { return used.cost({&block, 1}) > 0; });
  shared_.add(demand.shared);
}

bool Scheduler::cover(Id request, int64_t total_bytes, std::span<const SharedBlock> blocks) {
  Running& running = *std::ranges::find(running_, request, &Running::id);
  const int64_t own = running.own_part(total_bytes, blocks);
  const int64_t lacking = std::max<int64_t>(0, own - running.demand.own_bytes);
  const auto is_too_much = [&] {
    return lacking > 0 && limits_.bytes > 0 && reserved_bytes() + lacking > limits_.bytes;
  };
  if (is_too_much()) release_unused(running.demand, blocks);
  if (is_too_much()) return false;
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
  Running& running = *std::ranges::find(running_, request, &Running::id);
  // It may have left a prefix that makes others short, so they are asked again.
  if (running.came_long && tokens == 0 && running.demand.prompt_tokens > 0) {
    for (Waiting& waiting : waiting_) waiting.prompt_tokens = 0;
  }
  running.demand.prompt_tokens = tokens;
  running.fed_at = ++clock_;
}

int64_t Scheduler::step_tokens() const {
  return limits_.prefill_tokens > 0 ? limits_.prefill_tokens : std::numeric_limits<int64_t>::max();
}

/// So each that joins is shorter than the last, and a stream of them cannot keep a longer one waiting for ever.
bool Scheduler::must_wait_for_turn(int64_t prompt_tokens) const {
  constexpr int64_t much_shorter = 4;
  return is_long(prompt_tokens) && std::ranges::any_of(running_, [&](const Running& other) {
           const int64_t left = other.demand.prompt_tokens;
           return other.came_long && left > 0 && left < much_shorter * prompt_tokens;
         });
}

bool Scheduler::delays(const Demand& demand, const Blocked& blocked) const {
  int64_t bytes = blocked.bytes + demand.total_bytes();
  int64_t places = 2;
  for (const Running& other : running_) {
    if (other.id < blocked.id) continue;
    bytes += other.demand.total_bytes();
    ++places;
  }
  return bytes > limits_.bytes || places > limits_.requests;
}

void Scheduler::admit(const std::function<Demand(Id)>& demand_of, Plan& plan) {
  std::optional<Blocked> blocked;
  const auto must_wait = [&](int64_t tokens) { return blocked ? is_long(tokens) : must_wait_for_turn(tokens); };
  for (auto next = waiting_.begin(); next != waiting_.end() && running() < limits_.requests;) {
    if (must_wait(next->prompt_tokens)) {
      ++next;
      continue;
    }
    Demand demand = demand_of(next->id);
    next->prompt_tokens = demand.prompt_tokens;
    if (must_wait(next->prompt_tokens)) continue;
    const bool fits = limits_.bytes == 0 || reserved_with(demand) <= limits_.bytes;
    if (limits_.bytes > 0 && demand.total_bytes() > limits_.bytes) {
      plan.too_large.push_back(next->id);
    } else if (!fits && is_long(next->prompt_tokens)) {
      blocked = {next->id, demand.total_bytes()};
      continue;
    } else if (!fits || (blocked && delays(demand, *blocked))) {
      return;
    } else {
      reserve(demand);
      running_.push_back({.id = next->id, .demand = std::move(demand), .came_long = is_long(next->prompt_tokens)});
      plan.admitted.push_back(next->id);
    }
    next = waiting_.erase(next);
  }
}

Scheduler::Plan Scheduler::plan(const std::function<Demand(Id)>& demand_of) {
  Plan plan;
  admit(demand_of, plan);
  // Long prompts move on in turn. Half of the step is open to short ones, so that a question does not wait for a
  // document.
  const Running* due = nullptr;
  for (const Running& running : running_) {
    if (is_long(running.demand.prompt_tokens) && (due == nullptr || running.fed_at < due->fed_at)) due = &running;
  }
  int64_t open_tokens = step_tokens();
  if (due != nullptr) {
    plan.prefill.push_back({due->id, std::min(due->demand.prompt_tokens, step_tokens())});
    open_tokens /= 2;
  }
  for (const Running& running : running_) {
    const int64_t left = running.demand.prompt_tokens;
    if (left == 0) {
      plan.decode.push_back(running.id);
    } else if (!is_long(left) && left <= open_tokens) {
      plan.prefill.push_back({running.id, left});
      open_tokens -= left;
    }
  }
  return plan;
}

}  // namespace kvpress::detail
