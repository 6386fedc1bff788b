#include "ops/cuda/ops.hpp"

namespace kvpress::ops::cuda {

const Backend* backend() { return nullptr; }

}  // namespace kvpress::ops::cuda
