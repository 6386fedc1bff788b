#include "core/fail.hpp"
#include "ops/cuda/runtime.hpp"

namespace kvpress::ops::cuda {

int64_t free_bytes(int /*device*/) { detail::fail("this kvpress was built without CUDA"); }

}  // namespace kvpress::ops::cuda
