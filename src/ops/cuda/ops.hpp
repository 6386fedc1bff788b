#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops::cuda {

/// The ops that have CUDA kernels, for checked arguments. They take no quantized cache.
struct Backend {
  DeviceOps ops;
  int64_t max_head_dim;
  int64_t (*free_bytes)(c10::Device device);
  bool (*has_flash_attention)(c10::Device device);
};

/// Null if the library was built without nvcc.
const Backend* backend();

inline bool serves(const at::Tensor& tensor) { return tensor.is_cuda() && backend() != nullptr; }

}  // namespace kvpress::ops::cuda
