#include "pretend_gpu/device/state.hpp"

#include <ATen/record_function.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>
#include <utility>

#include "pretend_gpu/device/graphs.hpp"

namespace kvpress::pretend_gpu {
namespace {

struct State {
  std::recursive_mutex mutex;
  Counts counts;
  std::unordered_map<const char*, int64_t> launches;  ///< By the address of their name, which is quick
  std::set<std::string> attention_shapes;
  int64_t queued = 0;
  int64_t finished = 0;
  double busy_seconds = 0;  ///< By which the device's clock is ahead of the host's
};

State& state() {
  static State& instance = *new State;  // Never destroyed, as static tensors are freed after everything else.
  return instance;
}

std::string counts_file;

void write_counts() {
  const Counts counts = take_counts();
  std::ofstream(counts_file) << nlohmann::ordered_json{{"launches", total(counts.launches)},
                                                       {"syncs", total(counts.syncs)},
                                                       {"allocations", counts.allocations},
                                                       {"to_host_bytes", counts.to_host_bytes},
                                                       {"to_device_bytes", counts.to_device_bytes},
                                                       {"flash_calls", counts.flash_calls},
                                                       {"scalar_attention_pairs", counts.scalar_attention_pairs},
                                                       {"attention_shapes", counts.attention_shapes},
                                                       {"replays", counts.replays}}
                             << '\n';
}

/// Programs that this one starts, such as the hub's client, get no pretend GPU, and so cannot overwrite the counts.
[[maybe_unused]] const bool started = [] {
  unsetenv("LD_PRELOAD");
  const char* const file = std::getenv("PRETEND_GPU_COUNTS");
  counts_file = file != nullptr ? file : "";
  return counts_file.empty() || std::atexit(write_counts) == 0;
}();

thread_local bool is_loading_weights = false;

/// The library marks that work for profilers.
[[maybe_unused]] const at::CallbackHandle sees_loading = [] {
  static constexpr auto mark = [](const at::RecordFunction& range, bool begins) {
    if (std::string_view(range.name()) == "kvpress::load_weights") is_loading_weights = begins;
  };
  const auto begin = [](const at::RecordFunction& range) {
    mark(range, true);
    return std::unique_ptr<at::ObserverContext>();
  };
  const auto end = [](const at::RecordFunction& range, at::ObserverContext* /*context*/) { mark(range, false); };
  return at::addGlobalCallback(at::RecordFunctionCallback(begin, end).scopes({at::RecordScope::USER_SCOPE}));
}();

}  // namespace

std::unique_lock<std::recursive_mutex> exclusive() { return std::unique_lock(state().mutex); }

c10::DeviceIndex device_count() {
  static const char* const wanted = std::getenv("PRETEND_GPUS");
  return static_cast<c10::DeviceIndex>(wanted != nullptr ? std::stoi(wanted) : 1);
}

bool has_fault(std::string_view name) {
  static const char* const fault = std::getenv("PRETEND_GPU_FAULT");
  return fault != nullptr && name == fault;
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

Moment end_of_queue() {
  const auto lock = exclusive();
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  return {state().queued, now.count() + state().busy_seconds};
}

bool has_passed(const Moment& moment) {
  const auto lock = exclusive();
  return state().finished >= moment.work_before;
}

void note_launch(const char* name) {
  const auto lock = exclusive();
  ++state().launches[name];
  ++state().queued;
}

void note_sync(const char* cause, const Moment& until) {
  if (is_capturing()) refuse_in_capture(c10::str("a wait (", cause, ")"));
  const auto lock = exclusive();
  ++state().counts.syncs[cause];
  state().finished = std::max(state().finished, until.work_before);
}

void note_replay() {
  const auto lock = exclusive();
  ++state().counts.replays;
}

void note_allocation(int64_t bytes) {
  const auto lock = exclusive();
  ++state().counts.allocations;
  state().counts.largest_allocation = std::max(state().counts.largest_allocation, bytes);
}

void note_float32_tensor(int64_t bytes) {
  const auto lock = exclusive();
  state().counts.largest_float32_allocation = std::max(state().counts.largest_float32_allocation, bytes);
}

void note_download(int64_t bytes) {
  const auto lock = exclusive();
  state().counts.to_host_bytes += bytes;
}

void note_upload(int64_t bytes) {
  const auto lock = exclusive();
  if (!is_loading_weights) state().counts.to_device_bytes += bytes;
}

void note_flash_call() {
  const auto lock = exclusive();
  ++state().counts.flash_calls;
}

void note_scalar_pairs(int64_t pairs) {
  const auto lock = exclusive();
  state().counts.scalar_attention_pairs += pairs;
}

void note_attention_shape(const std::string& shape) {
  const auto lock = exclusive();
  state().attention_shapes.insert(shape);
}

int64_t total(const Tally& tally) {
  int64_t sum = 0;
  for (const auto& entry : tally) sum += entry.second;
  return sum;
}

Counts take_counts() {
  const auto lock = exclusive();
  Counts counts = std::exchange(state().counts, {});
  for (const auto& [name, count] : std::exchange(state().launches, {})) counts.launches[name] += count;
  counts.attention_shapes = std::ssize(state().attention_shapes);
  state().attention_shapes.clear();
  return counts;
}

void keep_busy(double seconds) {
  const auto lock = exclusive();
  note_launch("keep_busy");
  state().busy_seconds += seconds;
}

bool is_idle() { return has_passed(end_of_queue()); }

}  // namespace kvpress::pretend_gpu
