#pragma once

#include "ops/backend.hpp"
#include "ops/gpu_ops.hpp"

namespace kvpress::ops::cuda {

/// The ops that have CUDA kernels, for checked arguments. Only attention takes a quantized cache.
struct Backend {
  DeviceOps ops;
  int64_t max_head_dim;
  int64_t max_sampled_vocabulary;
  /// Why the device cannot run the kernels. Null if it can, and only then may the rest be used on it.
  const char* (*kernel_fault)(c10::Device device);
  int64_t (*free_bytes)(c10::Device device);
  int64_t (*multiprocessors)(c10::Device device);
  std::unique_ptr<GraphRecorder> (*graph_recorder)(c10::Device device);
};

/// Null if the library was built without nvcc.
const Backend* backend();

/// Why a GPU cannot run the kernels that were built. Null if it can, and where there are none or it is no GPU.
inline const char* kernel_fault(c10::Device device) {
  return device.is_cuda() && backend() != nullptr ? backend()->kernel_fault(device) : nullptr;
}

inline bool serves(c10::Device device) {
  return device.is_cuda() && backend() != nullptr && kernel_fault(device) == nullptr;
}

inline bool serves(const at::Tensor& tensor) { return serves(tensor.device()); }

}  // namespace kvpress::ops::cuda
