#pragma once

#include "ops/backend.hpp"
#include "ops/gpu_ops.hpp"

namespace kvpress::ops::cuda {

/// The ops that have CUDA kernels, for checked arguments. Only attention takes a quantized cache.
struct Backend {
  DeviceOps ops;
  int64_t max_head_dim;
  int64_t max_sampled_vocabulary;
  int64_t (*free_bytes)(c10::Device device);
  bool (*has_flash_attention)(c10::Device device);
  std::unique_ptr<GraphRecorder> (*graph_recorder)(c10::Device device);
};

/// Null if the library was built without nvcc.
const Backend* backend();

inline bool serves(const at::Tensor& tensor) { return tensor.is_cuda() && backend() != nullptr; }

}  // namespace kvpress::ops::cuda
