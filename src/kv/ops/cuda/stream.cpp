#include "ops/cuda/stream.hpp"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <mutex>

// Graphs are captured with CUDA's own calls. LibTorch's CUDAGraph would involve its random generator, which a failed
// capture leaves unusable for the whole application.
namespace kvpress::ops::cuda {
namespace {

/// A stream to capture on, and the pool for what LibTorch allocates meanwhile: cuBLAS's workspace for that stream. A
/// graph holds the address, so the memory must never serve anything else.
struct CaptureLane {
  c10::cuda::CUDAStream stream;
  c10::cuda::MempoolId_t pool;
};

/// cuBLAS keeps a workspace for each stream that it has seen, so lanes are used again and never destroyed.
class IdleLanes {
 public:
  /// Never destroyed, as a model may outlive every other static.
  static IdleLanes& of_process() {
    static IdleLanes& instance = *new IdleLanes;
    return instance;
  }

  /// The default stream cannot be captured, and one from LibTorch's pool would share its workspace with others.
  CaptureLane take(c10::Device device) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(lanes_, device, [](const CaptureLane& lane) { return lane.stream.device(); });
    if (found != lanes_.end()) {
      const CaptureLane lane = *found;
      lanes_.erase(found);
      return lane;
    }
    const c10::cuda::CUDAGuard guard(device);
    cudaStream_t created = nullptr;
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    return {c10::cuda::getStreamFromExternal(created, device.index()), at::cuda::graph_pool_handle()};
  }

  void give_back(const CaptureLane& lane) {
    const std::scoped_lock lock(mutex_);
    lanes_.push_back(lane);
  }

 private:
  std::mutex mutex_;
  std::vector<CaptureLane> lanes_;
};

/// Newer allocators must be told, and older ones conclude it from the pool.
void mark_capture(auto& allocator, c10::DeviceIndex device, bool begins) {
  if constexpr (requires { allocator.markCaptureBegin(device); })
    begins ? allocator.markCaptureBegin(device) : allocator.markCaptureEnd(device);
}

using Graph = std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)>;

/// However it ends, the stream and the allocator are as before.
Graph capture(const CaptureLane& lane, const std::function<void()>& work) {
  const c10::cuda::CUDAStreamGuard guard(lane.stream);
  const c10::DeviceIndex device = lane.stream.device_index();
  cudaStream_t stream = lane.stream.stream();
  auto& allocator = *c10::cuda::CUDACachingAllocator::get();
  allocator.beginAllocateToPool(device, lane.pool, [stream](cudaStream_t other) { return other == stream; });
  const auto leave_pool = c10::make_scope_exit([&] { allocator.endAllocateToPool(device, lane.pool); });
  // Other threads may go on using the device.
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  mark_capture(allocator, device, /*begins=*/true);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &captured);
  Graph graph(captured, cudaGraphDestroy);
  mark_capture(allocator, device, /*begins=*/false);
  if (status != cudaSuccess) cudaGetLastError();  // Or the next launch would report it.
  if (failure) std::rethrow_exception(failure);
  C10_CUDA_CHECK(status);
  return graph;
}

class StreamRecorder final : public GraphRecorder {
 public:
  explicit StreamRecorder(c10::Device device) : lane_(IdleLanes::of_process().take(device)) {}
  StreamRecorder(const StreamRecorder&) = delete;
  StreamRecorder& operator=(const StreamRecorder&) = delete;
  ~StreamRecorder() override { IdleLanes::of_process().give_back(lane_); }

  std::function<void()> record(const std::function<void()>& work) override {
    const c10::Device device = lane_.stream.device();
    const c10::cuda::CUDAGuard guard(device);
    cudaGraphExec_t made = nullptr;
    // Under LibTorch's cudaMallocAsync back end the graph itself allocates the workspace, at each launch.
    const cudaError_t status =
        cudaGraphInstantiateWithFlags(&made, capture(lane_, work).get(), cudaGraphInstantiateFlagAutoFreeOnLaunch);
    if (status != cudaSuccess) cudaGetLastError();
    C10_CUDA_CHECK(status);
    return [device, graph = std::shared_ptr<CUgraphExec_st>(made, cudaGraphExecDestroy)] {
      const c10::cuda::CUDAGuard on_device(device);
      C10_CUDA_CHECK(cudaGraphLaunch(graph.get(), c10::cuda::getCurrentCUDAStream(device.index()).stream()));
    };
  }

 private:
  CaptureLane lane_;
};

}  // namespace

void* current_stream(c10::Device device) { return c10::cuda::getCurrentCUDAStream(device.index()).stream(); }

std::unique_ptr<GraphRecorder> graph_recorder(c10::Device device) { return std::make_unique<StreamRecorder>(device); }

}  // namespace kvpress::ops::cuda
