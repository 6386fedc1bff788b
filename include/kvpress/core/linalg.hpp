#pragma once

#include <c10/core/Device.h>

namespace kvpress {

/// Call it before an ATen op that factors or solves on `device`, such as linalg_inv_ex. LibTorch loads its CUDA solvers
/// at the first such op, and throws if two threads get there at once: https://github.com/pytorch/pytorch/issues/90613
void load_solvers(c10::Device device);

}  // namespace kvpress
