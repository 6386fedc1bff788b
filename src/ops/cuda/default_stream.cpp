#include "ops/cuda/stream.hpp"

namespace kvpress::ops::cuda {

// For a CPU build of LibTorch, which has no streams.
void* current_stream(c10::Device /*device*/) { return nullptr; }

}  // namespace kvpress::ops::cuda
