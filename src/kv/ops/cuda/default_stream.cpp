#include "core/fail.hpp"
#include "ops/cuda/stream.hpp"

// For a CPU build of LibTorch, which has neither streams nor graphs.
namespace kvpress::ops::cuda {

void* current_stream(c10::Device /*device*/) { return nullptr; }

std::unique_ptr<GraphRecorder> graph_recorder(c10::Device /*device*/) {
  kvpress::detail::fail<Error>("this LibTorch has no CUDA graphs");
}

}  // namespace kvpress::ops::cuda
