#pragma once

#include <cstdint>

namespace kvpress::ops::cuda {

int64_t free_bytes(int device);

}  // namespace kvpress::ops::cuda
