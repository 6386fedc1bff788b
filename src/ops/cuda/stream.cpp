#include "ops/cuda/stream.hpp"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>

namespace kvpress::ops::cuda {
namespace {

using Graph = at::cuda::CUDAGraph;

/// What all recorders must share, because LibTorch's own state for graphs belongs to the process.
struct Captures {
  /// Never destroyed, as a model may outlive every other static.
  static Captures& of_process() {
    static Captures& instance = *new Captures;
    return instance;
  }

  /// LibTorch 2.11 records and destroys graphs without a lock.
  std::recursive_mutex mutex;
  /// cuBLAS keeps a workspace for each stream that it has seen, so streams are used again.
  std::vector<c10::cuda::CUDAStream> idle_streams;
  /// The allocators go on consulting a graph whose capture did not end.
  std::vector<std::shared_ptr<Graph>> broken_graphs;
};

/// The default stream cannot be captured, and one from LibTorch's pool would share its cuBLAS workspace with others.
c10::cuda::CUDAStream take_stream(c10::Device device) {
  const std::scoped_lock lock(Captures::of_process().mutex);
  std::vector<c10::cuda::CUDAStream>& idle = Captures::of_process().idle_streams;
  if (const auto found = std::ranges::find(idle, device, &c10::cuda::CUDAStream::device); found != idle.end()) {
    const c10::cuda::CUDAStream stream = *found;
    idle.erase(found);
    return stream;
  }
  const c10::cuda::CUDAGuard guard(device);
  cudaStream_t created = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
  return c10::cuda::getStreamFromExternal(created, device.index());
}

std::shared_ptr<Graph> new_graph() {
  return {new Graph, [](Graph* graph) {
            const std::scoped_lock lock(Captures::of_process().mutex);
            delete graph;
          }};
}

std::exception_ptr failure_of(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

class TorchRecorder final : public GraphRecorder {
 public:
  explicit TorchRecorder(c10::Device device) : stream_(take_stream(device)) {}
  TorchRecorder(const TorchRecorder&) = delete;
  TorchRecorder& operator=(const TorchRecorder&) = delete;

  ~TorchRecorder() override {
    const std::scoped_lock lock(Captures::of_process().mutex);
    first_.reset();
    Captures::of_process().idle_streams.push_back(stream_);
  }

  std::function<void()> record(const std::function<void()>& work) override {
    const std::scoped_lock lock(Captures::of_process().mutex);
    const c10::cuda::CUDAStreamGuard guard(stream_);
    const c10::cuda::MempoolId_t pool = first_ ? first_->pool() : at::cuda::graph_pool_handle();
    const std::shared_ptr<Graph> graph = new_graph();
    graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);  // Other threads may go on using the device.
    const std::exception_ptr in_work = failure_of(work);
    const std::exception_ptr at_end = failure_of([&] { graph->capture_end(); });
    if (at_end) {
      Captures::of_process().broken_graphs.push_back(graph);
      failure_of([&] { c10::cuda::CUDACachingAllocator::endAllocateToPool(stream_.device_index(), pool); });
    }
    if (in_work || at_end) std::rethrow_exception(in_work ? in_work : at_end);
    if (!first_) first_ = graph;
    return [graph] { graph->replay(); };
  }

 private:
  c10::cuda::CUDAStream stream_;
  /// cuBLAS takes its workspace for the stream from this one's pool, and the later graphs use that too.
  std::shared_ptr<Graph> first_;
};

}  // namespace

void* current_stream(c10::Device device) { return c10::cuda::getCurrentCUDAStream(device.index()).stream(); }

std::unique_ptr<GraphRecorder> graph_recorder(c10::Device device) { return std::make_unique<TorchRecorder>(device); }

}  // namespace kvpress::ops::cuda
