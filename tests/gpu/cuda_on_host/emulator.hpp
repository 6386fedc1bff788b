#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <set>
#include <string_view>

#include "cuda_on_host/context.hpp"

// Runs CUDA kernel source on the CPU: one block at a time, and one fiber for each of its threads. A warp runs all the
// way to its next barrier before another starts, which is what exposes a missing one. It cannot see races between
// blocks, or anything about the compiler and the hardware.
namespace kvpress::emulator {

struct Index {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};

/// Of blocks, of warps in a block, and of lanes in a warp.
enum class Order { forward, reverse, shuffled };

/// Its line and its file.
using Barrier = std::pair<int, std::string_view>;

struct Settings {
  Order order = Order::forward;
  Barrier skipped_barrier;  ///< To show that the tests notice.
  std::set<Barrier> barriers_reached;
};

inline Settings settings;

/// Where kernels run: by default on ordinary memory. The pretend GPU puts itself here.
struct Device {
  /// Calls `blocks`, which runs the whole launch, and may be kept to run it again.
  void (*run)(const char* name, const std::function<void()>& blocks) = [](const char*, const auto& blocks) {
    blocks();
  };
  int64_t (*free_bytes)() = [] { return int64_t{0}; };
  /// Null if it can run kernels.
  const char* (*loading_fault)() = []() -> const char* { return nullptr; };
  void (*note_scalar_pairs)(int64_t pairs) = [](int64_t) {};
};

Device& device();

/// Throws for a geometry that CUDA would refuse, and for threads that wait for each other in different places.
void launch(const char* name, Index grid, unsigned threads, const std::function<void()>& kernel);

// The rest is for kernels. It is inlined, as they spend most of their time in it.

constexpr unsigned warp_lanes = 32;

inline Index thread_index{0, 0, 0};
inline Index block_index{0, 0, 0};

struct Fiber {
  /// Besides the lines of barriers.
  enum Stop { unstarted = 0, at_shuffle = -1, done = -2 };

  Context context;
  Fiber* next = nullptr;  ///< The lane that runs after it, or after the last one the scheduler
  unsigned thread = 0;
  int stop = unstarted;
};

/// The warp that runs.
struct Warp {
  using Values = std::array<uint64_t, warp_lanes>;

  Fiber* running;
  unsigned lanes_at_shuffle;
  Values* sent;       ///< To the shuffle that the lanes are coming to
  Values* published;  ///< By the last complete one
};
inline Warp warp;

[[gnu::always_inline]] inline void park(int stop) {
  Fiber& own = *warp.running;
  Fiber& next = *own.next;
  own.stop = stop;
  warp.running = &next;
  thread_index.x = next.thread;
  switch_to(own.context, next.context);
}

[[gnu::always_inline]] inline void barrier(const Barrier& place) {
  if (place == settings.skipped_barrier) return;
  if (thread_index.x == 0) settings.barriers_reached.insert(place);
  park(place.first);
}

/// What a lane of this warp gave to its last shuffle.
inline uint64_t shuffled_by(unsigned lane) { return (*warp.published)[lane]; }

/// Waits for the whole warp, and returns the value of lane `source`, or its own if there is no such lane.
[[gnu::always_inline]] inline uint64_t shuffle(uint64_t value, int source) {
  const unsigned own = thread_index.x % warp_lanes;
  (*warp.sent)[own] = value;
  ++warp.lanes_at_shuffle;
  park(Fiber::at_shuffle);
  return shuffled_by(static_cast<unsigned>(source) < warp_lanes ? source : own);
}

/// Waits for the whole warp, and returns whether it holds in any lane.
[[gnu::always_inline]] inline bool any_lane(bool holds) {
  shuffle(holds ? 1 : 0, 0);
  return *warp.published != Warp::Values{};
}

}  // namespace kvpress::emulator
