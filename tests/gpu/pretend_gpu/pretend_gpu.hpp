#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

// A GPU for machines that have none. It claims the CUDA dispatch key of a CPU build of LibTorch, so that unchanged code
// runs with `--device cuda`: ATen's CPU kernels under CUDA's rules, and our CUDA kernels in the emulator.
//
// Link it before libkvpress, or preload it. PRETEND_GPUS is the number of devices, and PRETEND_GPU_COUNTS names a file
// that gets the totals at exit. PRETEND_GPU_FAULT gives it one of these faults:
//
//   too_old    It cannot load our kernels.
//   no_nvrtc   cuDNN cannot compile, so scaled_dot_product_attention throws for 16-bit types.
//
// This header is what tests can ask of it.
namespace kvpress::pretend_gpu {

/// How often each op or kernel did something, by its name.
using Tally = std::map<std::string, int64_t>;

int64_t total(const Tally& tally);

struct Counts {
  Tally launches;  ///< Those in a graph count each time that it is replayed.
  /// The host waited. Copies count as "download" and "blocking upload", unless they are non-blocking and pinned.
  Tally syncs;
  int64_t allocations = 0;
  int64_t largest_allocation = 0;  ///< In bytes
  int64_t largest_float32_allocation = 0;
  int64_t to_host_bytes = 0;
  int64_t to_device_bytes = 0;  ///< Without those of a model that is being loaded
  int64_t flash_calls = 0;
  /// Of a query head's token and a key, that our kernels scored without tensor cores
  int64_t scalar_attention_pairs = 0;
  int64_t attention_shapes = 0;  ///< Distinct ones given to scaled_dot_product_attention. cuDNN plans anew for each.
  int64_t replays = 0;           ///< Of graphs
};

/// Returns the counts since the last call.
Counts take_counts();

/// Queues work that takes `seconds` on the device's clock, and no real time.
void keep_busy(double seconds);

/// Whether the host has waited for all the work that it queued.
bool is_idle();

/// Records `work` as a graph, and returns what replays it.
std::function<void()> record_graph(c10::Device device, const std::function<void()>& work);

/// What goes wrong with the graphs that are recorded from now on.
enum class GraphFault { none, refuses, loses_first_launch };
void set_graph_fault(GraphFault fault);

}  // namespace kvpress::pretend_gpu
