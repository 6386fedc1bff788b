#pragma once

#include <ATen/core/Tensor.h>

namespace kvpress::detail {

/// The CPU computes in float32 whatever the weights' type; a GPU computes in that type.
inline at::ScalarType activation_type(at::ScalarType weights, at::Device device) {
  return device.is_cpu() ? at::kFloat : weights;
}

}  // namespace kvpress::detail
