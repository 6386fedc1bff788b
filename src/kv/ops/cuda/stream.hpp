#pragma once

#include "ops/gpu_ops.hpp"

// What needs LibTorch's CUDA runtime.
namespace kvpress::ops::cuda {

/// LibTorch's current cudaStream_t for `device`.
void* current_stream(c10::Device device);

std::unique_ptr<GraphRecorder> graph_recorder(c10::Device device);

}  // namespace kvpress::ops::cuda
