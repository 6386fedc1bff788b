#pragma once

#include <c10/core/Device.h>

namespace kvpress::ops::cuda {

/// LibTorch's current cudaStream_t for `device`.
void* current_stream(c10::Device device);

}  // namespace kvpress::ops::cuda
