#include "kernels.hpp"
#include "platform.cuh"

namespace kvpress::cuda {

int64_t free_bytes() { return free_device_bytes(); }

bool has_flash_attention() { return compute_capability() >= 8; }

}  // namespace kvpress::cuda
