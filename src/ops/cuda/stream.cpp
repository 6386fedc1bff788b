#include "ops/cuda/stream.hpp"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace kvpress::ops::cuda {
namespace {

class TorchRecorder final : public GraphRecorder {
 public:
  // The default stream cannot be captured.
  explicit TorchRecorder(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index())) {}

  std::function<void()> record(const std::function<void()>& work) override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads may go on using the device meanwhile.
    graph->capture_begin(first_ ? first_->pool() : c10::cuda::MempoolId_t{0, 0}, cudaStreamCaptureModeThreadLocal);
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();  // The stream must leave the capture in any case.
    }
    graph->capture_end();
    if (failure) std::rethrow_exception(failure);
    if (!first_) first_ = graph;
    return [graph] { graph->replay(); };
  }

 private:
  c10::cuda::CUDAStream stream_;
  /// cuBLAS takes its workspace for the stream from this one's pool, and the later graphs use that too.
  std::shared_ptr<at::cuda::CUDAGraph> first_;
};

}  // namespace

void* current_stream(c10::Device device) { return c10::cuda::getCurrentCUDAStream(device.index()).stream(); }

std::unique_ptr<GraphRecorder> graph_recorder(c10::Device device) { return std::make_unique<TorchRecorder>(device); }

}  // namespace kvpress::ops::cuda
