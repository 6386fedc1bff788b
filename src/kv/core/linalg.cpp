#include <ATen/ATen.h>

#include <kvpress/core/linalg.hpp>

namespace kvpress {

void load_solvers(c10::Device device) {
  if (!device.is_cuda()) return;
  [[maybe_unused]] static const bool loaded = [&] {
    at::linalg_cholesky_ex(at::eye(2, at::TensorOptions(device).dtype(at::kFloat)));
    return true;
  }();
}

}  // namespace kvpress
