#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>

namespace kvpress {
namespace {

/// LibTorch never gives pinned memory back, so large tensors go without.
constexpr size_t most_pinned_bytes = size_t{64} << 20;

/// A copy from pageable memory may wait for the GPU. LibTorch keeps a pinned one until the GPU has read it.
at::Tensor staged_for(at::Device device, const at::Tensor& tensor) {
  if (!device.is_cuda() || !tensor.is_cpu() || tensor.nbytes() > most_pinned_bytes) return tensor;
  return at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
}

}  // namespace

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  // Nothing would wait for a copy to the host before it is read.
  return staged_for(device, tensor).to(device, /*non_blocking=*/!device.is_cpu());
}

void upload_into(const at::Tensor& target, const at::Tensor& tensor) {
  target.copy_(staged_for(target.device(), tensor), /*non_blocking=*/!target.is_cpu());
}

}  // namespace kvpress
