#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>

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

struct Settings {
  Order order = Order::forward;
  std::string skipped_barrier;  ///< "file:line", to show that the tests notice.
  std::set<std::string> barriers_reached;
};

Settings& settings();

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

// For kernels.
inline Index thread_index{0, 0, 0};
inline Index block_index{0, 0, 0};
void barrier(const char* file, int line);
/// Waits for the whole warp, and returns the value of lane `source`, or its own if there is no such lane.
uint64_t shuffle(uint64_t value, int source);
/// What a lane of this warp gave to its last shuffle.
uint64_t shuffled_by(int lane);
/// Waits for the whole warp, and returns whether it holds in any lane.
bool any_lane(bool holds);

}  // namespace kvpress::emulator
