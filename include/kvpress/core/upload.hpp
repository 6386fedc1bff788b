#pragma once

#include <ATen/core/Tensor.h>

namespace kvpress {

/// `tensor` on `device`. Unlike Tensor::to, it does not wait for a GPU to finish all earlier work, unless the tensor
/// has more than 64 MiB.
at::Tensor upload(const at::Tensor& tensor, at::Device device);

/// The same, into memory that exists.
void upload_into(const at::Tensor& target, const at::Tensor& tensor);

}  // namespace kvpress
