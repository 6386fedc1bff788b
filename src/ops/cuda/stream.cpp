#include "ops/cuda/stream.hpp"

#include <c10/cuda/CUDAStream.h>

namespace kvpress::ops::cuda {

void* current_stream(c10::Device device) { return c10::cuda::getCurrentCUDAStream(device.index()).stream(); }

}  // namespace kvpress::ops::cuda
