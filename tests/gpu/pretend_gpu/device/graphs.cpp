#include "pretend_gpu/device/graphs.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <atomic>

#include "ops/cuda/stream.hpp"
#include "pretend_gpu/device/memory.hpp"
#include "pretend_gpu/device/state.hpp"

namespace kvpress::pretend_gpu {
namespace {

using Graph = std::vector<std::function<void()>>;

thread_local Graph* graph_in_capture = nullptr;
std::atomic<GraphFault> graph_fault = GraphFault::none;

struct Recorder final : ops::GraphRecorder {
  explicit Recorder(c10::Device own) : device(own) {}

  std::function<void()> record(const std::function<void()>& work) override { return record_graph(device, work); }

  c10::Device device;
};

}  // namespace

bool is_capturing() { return graph_in_capture != nullptr; }

void refuse_in_capture(std::string_view what) {
  TORCH_CHECK(!is_capturing(), "pretend GPU: a graph cannot hold ", what);
}

void add_to_graph(std::function<void()> launch) { graph_in_capture->push_back(std::move(launch)); }

void set_graph_fault(GraphFault fault) { graph_fault = fault; }

std::function<void()> record_graph(c10::Device device, const std::function<void()>& work) {
  TORCH_CHECK(graph_fault != GraphFault::refuses, "pretend GPU: no capture today");
  refuse_in_capture("another capture");
  Graph graph;
  graph_in_capture = &graph;
  const auto end_capture = c10::make_scope_exit([] { graph_in_capture = nullptr; });
  work();
  if (graph_fault == GraphFault::loses_first_launch) graph.erase(graph.begin());
  return [device, graph] {
    const c10::DeviceGuard guard(device);
    const auto lock = exclusive();
    const KernelAccess access;  // Once for all launches, as the host does nothing between them.
    note_replay();
    for (const std::function<void()>& launch : graph) launch();
  };
}

}  // namespace kvpress::pretend_gpu

namespace kvpress::ops::cuda {

void* current_stream(c10::Device /*device*/) { return nullptr; }

std::unique_ptr<GraphRecorder> graph_recorder(c10::Device device) {
  return std::make_unique<pretend_gpu::Recorder>(device);
}

}  // namespace kvpress::ops::cuda
