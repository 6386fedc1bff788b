#pragma once

#include <ATen/core/Tensor.h>

namespace kvpress {

/// `tensor` on `device`. Unlike Tensor::to, it does not wait for a GPU to finish all earlier work.
inline at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  // Nothing would wait for a copy to the host before it is read.
  return tensor.to(device, /*non_blocking=*/!device.is_cpu());
}

}  // namespace kvpress
