#include "cuda_on_host/emulator.hpp"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace kvpress::emulator {
namespace {

constexpr unsigned warp_lanes = 32;
constexpr size_t stack_bytes = 32 << 10;

/// Where a fiber, or the scheduler, goes on.
struct Context {
  void* registers[5] = {};            ///< For __builtin_setjmp
  const ucontext_t* start = nullptr;  ///< If set, it has yet to run.
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  enum State { ready, at_shuffle, at_barrier, done };

  Context context;
  std::unique_ptr<ucontext_t> start = std::make_unique<ucontext_t>();
  std::vector<char> stack = std::vector<char>(stack_bytes);
  State state = ready;
  int barrier_line = 0;
  uint64_t sent = 0;
  uint64_t published = 0;  ///< What it sent to the last complete shuffle.
};

struct Machine {
  std::vector<Fiber> fibers{1024};
  const std::function<void()>* kernel = nullptr;
  Context scheduler;
  Context* last_left = nullptr;
  unsigned warp_start = 0;                ///< The first thread of the warp that runs
  std::span<const unsigned> lanes_to_go;  ///< Before the scheduler looks at that warp again
  std::mt19937 random{1};
};

Machine machine;

// AddressSanitizer must be told of each change of stack.
#ifdef __SANITIZE_ADDRESS__
void announce_switch(const Context& to) { __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes); }
void confirm_switch() {
  __sanitizer_finish_switch_fiber(nullptr, &machine.last_left->stack, &machine.last_left->stack_bytes);
}
#else
void announce_switch(const Context& /*to*/) {}
void confirm_switch() {}
#endif

/// The compiler's own jumps, because swapcontext makes a system call each time, and the sanitizer's longjmp wipes what
/// it knows of a stack. They may not share a function.
[[gnu::noinline, gnu::no_sanitize_address]] void enter(Context& to) {
  if (to.start != nullptr) setcontext(std::exchange(to.start, nullptr));
  __builtin_longjmp(to.registers, 1);
}

/// Returns when another switches back, with what lane `source` has published by then, if that is a lane. Every return
/// after a switch is mispredicted, so a shuffle ends here and not in a caller.
[[gnu::noinline, gnu::no_sanitize_address]] uint64_t switch_to(Context& from, Context& to,
                                                               unsigned source = warp_lanes) {
  announce_switch(to);
  machine.last_left = &from;
  if (__builtin_setjmp(from.registers) == 0) enter(to);
  confirm_switch();
  return source < warp_lanes ? machine.fibers[machine.warp_start + source].published : 0;
}

/// The warp's next lane that can run, which becomes the current thread, or after the last one the scheduler.
Context& next_turn() {
  while (!machine.lanes_to_go.empty()) {
    thread_index.x = machine.warp_start + machine.lanes_to_go.front();
    machine.lanes_to_go = machine.lanes_to_go.subspan(1);
    if (machine.fibers[thread_index.x].state == Fiber::ready) return machine.fibers[thread_index.x].context;
  }
  return machine.scheduler;
}

uint64_t park(Fiber::State state, unsigned source = warp_lanes) {
  Fiber& fiber = machine.fibers[thread_index.x];
  fiber.state = state;
  return switch_to(fiber.context, next_turn(), source);
}

/// A fiber lives for good, and runs one thread of each block.
void run_threads() {
  confirm_switch();
  for (;;) {
    (*machine.kernel)();
    park(Fiber::done);
  }
}

void start(Fiber& fiber) {
  // One that a failed launch left waiting starts afresh.
  if (fiber.state != Fiber::done) {
    getcontext(fiber.start.get());
    fiber.start->uc_stack = {fiber.stack.data(), 0, stack_bytes};
    makecontext(fiber.start.get(), run_threads, 0);
    fiber.context = {.start = fiber.start.get(), .stack = fiber.stack.data(), .stack_bytes = stack_bytes};
  }
  fiber.state = Fiber::ready;
}

std::vector<unsigned> in_order(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0U);
  if (settings().order == Order::reverse) std::ranges::reverse(indices);
  if (settings().order == Order::shuffled) std::ranges::shuffle(indices, machine.random);
  return indices;
}

void run_warp(unsigned first) {
  const std::span warp = std::span(machine.fibers).subspan(first, warp_lanes);
  machine.warp_start = first;
  for (const std::vector<unsigned> lanes = in_order(warp_lanes);;) {
    machine.lanes_to_go = lanes;
    if (Context& lane = next_turn(); &lane != &machine.scheduler) switch_to(machine.scheduler, lane);
    const auto shuffling = std::ranges::count(warp, Fiber::at_shuffle, &Fiber::state);
    if (shuffling == 0) return;
    if (shuffling != warp_lanes) throw std::runtime_error("emulator: only a part of a warp reached a shuffle");
    for (Fiber& fiber : warp) {
      fiber.published = fiber.sent;
      fiber.state = Fiber::ready;
    }
  }
}

void run_block(std::span<Fiber> fibers) {
  std::ranges::for_each(fibers, start);
  for (;;) {
    for (const unsigned warp : in_order(fibers.size() / warp_lanes)) run_warp(warp * warp_lanes);
    if (std::ranges::count(fibers, Fiber::done, &Fiber::state) == std::ssize(fibers)) return;
    for (Fiber& fiber : fibers) {
      if (fiber.state != Fiber::at_barrier || fiber.barrier_line != fibers[0].barrier_line) {
        throw std::runtime_error("emulator: only a part of a block reached a barrier");
      }
      fiber.state = Fiber::ready;
    }
  }
}

}  // namespace

Settings& settings() {
  static Settings instance;
  return instance;
}

Device& device() {
  static Device instance;
  return instance;
}

void launch(const char* name, Index grid, unsigned threads, const std::function<void()>& kernel) {
  if (threads == 0 || threads > 1024 || threads % warp_lanes != 0 || grid.x > 0x7FFFFFFF || grid.y > 65535 ||
      grid.z != 1) {
    throw std::runtime_error("emulator: invalid launch geometry");
  }
  device().run(name, [=] {
    machine.kernel = &kernel;
    for (const unsigned block : in_order(grid.x * grid.y)) {
      block_index = {block % grid.x, block / grid.x, 0};
      run_block(std::span(machine.fibers).first(threads));
    }
  });
}

void barrier(const char* file, int line) {
  if (thread_index.x == 0 || !settings().skipped_barrier.empty()) {
    const std::string place = file + (":" + std::to_string(line));
    if (place == settings().skipped_barrier) return;
    settings().barriers_reached.insert(place);
  }
  machine.fibers[thread_index.x].barrier_line = line;
  park(Fiber::at_barrier);
}

uint64_t shuffle(uint64_t value, int source) {
  machine.fibers[thread_index.x].sent = value;
  const auto lane = static_cast<unsigned>(source);
  return park(Fiber::at_shuffle, lane < warp_lanes ? lane : thread_index.x % warp_lanes);
}

uint64_t shuffled_by(int lane) { return machine.fibers[thread_index.x / warp_lanes * warp_lanes + lane].published; }

bool any_lane(bool holds) {
  shuffle(holds ? 1 : 0, 0);
  const std::span warp = std::span(machine.fibers).subspan(thread_index.x - thread_index.x % warp_lanes, warp_lanes);
  return std::ranges::any_of(warp, &Fiber::published);
}

}  // namespace kvpress::emulator
