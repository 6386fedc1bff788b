#include "cuda_on_host/emulator.hpp"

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

constexpr unsigned most_threads = 1024;
/// No multiple of a page, or the tops of all stacks would compete for the same lines of the cache.
constexpr size_t stack_bytes = (32 << 10) + 7 * 64;

struct Machine {
  std::vector<Fiber> fibers{most_threads};
  std::vector<std::unique_ptr<std::byte[]>> stacks{most_threads};
  const std::function<void()>* kernel = nullptr;
  Fiber scheduler;
  std::array<Warp::Values, 2> shuffled{};
  std::mt19937 random{1};
};

Machine machine;

/// A fiber lives for good, and runs one thread of each block.
void run_threads() {
  for (;;) {
    (*machine.kernel)();
    park(Fiber::done);
  }
}

/// One that a failed launch left waiting starts afresh, on a stack in which the sanitizer knows no frames.
void start(unsigned thread) {
  if (machine.fibers[thread].stop == Fiber::done) return;
  std::unique_ptr<std::byte[]>& stack = machine.stacks[thread];
  stack = std::make_unique_for_overwrite<std::byte[]>(stack_bytes);
  machine.fibers[thread] = {.context = context_for(run_threads, {stack.get(), stack_bytes}), .thread = thread};
}

/// Fills `indices` with their own numbers, in the order of the settings.
std::span<const unsigned> in_order(std::span<unsigned> indices) {
  std::iota(indices.begin(), indices.end(), 0U);
  if (settings.order == Order::reverse) std::ranges::reverse(indices);
  if (settings.order == Order::shuffled) std::ranges::shuffle(indices, machine.random);
  return indices;
}

/// Up to its next barrier.
void run_warp(std::span<Fiber> lanes) {
  std::array<unsigned, warp_lanes> order;
  Fiber* last = &machine.scheduler;
  for (const unsigned lane : in_order(order)) last = last->next = &lanes[lane];
  last->next = &machine.scheduler;

  warp = {&machine.scheduler, 0, &machine.shuffled.front(), &machine.shuffled.back()};
  for (;;) {
    park(Fiber::at_shuffle);
    const unsigned shuffling = std::exchange(warp.lanes_at_shuffle, 0);
    if (shuffling == 0) return;
    if (shuffling != warp_lanes) throw std::runtime_error("emulator: only a part of a warp reached a shuffle");
    std::swap(warp.sent, warp.published);
  }
}

void run_block(std::span<Fiber> fibers) {
  std::array<unsigned, most_threads / warp_lanes> order;
  do {
    for (const size_t index : in_order(std::span(order).first(fibers.size() / warp_lanes)))
      run_warp(fibers.subspan(index * warp_lanes, warp_lanes));
    if (std::ranges::count(fibers, fibers[0].stop, &Fiber::stop) != std::ssize(fibers))
      throw std::runtime_error("emulator: only a part of a block reached a barrier");
  } while (fibers[0].stop != Fiber::done);
}

}  // namespace

Device& device() {
  static Device instance;
  return instance;
}

void launch(const char* name, Index grid, unsigned threads, const std::function<void()>& kernel) {
  if (threads == 0 || threads > most_threads || threads % warp_lanes != 0 || grid.x > 0x7FFFFFFF || grid.y > 65535 ||
      grid.z != 1) {
    throw std::runtime_error("emulator: invalid launch geometry");
  }
  device().run(name, [=] {
    machine.kernel = &kernel;
    for (unsigned thread = 0; thread < threads; ++thread) start(thread);
    std::vector<unsigned> order(size_t{grid.x} * grid.y);
    for (const unsigned block : in_order(order)) {
      block_index = {block % grid.x, block / grid.x, 0};
      run_block(std::span(machine.fibers).first(threads));
    }
  });
}

}  // namespace kvpress::emulator
