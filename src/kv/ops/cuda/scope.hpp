#pragma once

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

#include "kernels.hpp"
#include "ops/backend.hpp"
#include "ops/cuda/stream.hpp"

// From tensors to the launchers' pointers. Nothing here is particular to a GPU, so the emulator's tests cover it too.
namespace kvpress::ops::cuda {

namespace launcher = kvpress::cuda;

/// Makes a device the current one. Workspaces come from LibTorch's allocator, which reuses them in stream order.
struct Scope {
  explicit Scope(at::Device wanted) : guard(wanted), device(wanted), stream(current_stream(device)) {}
  explicit Scope(const at::Tensor& tensor) : Scope(tensor.device()) {}

  at::Tensor empty(at::IntArrayRef shape, at::ScalarType type) const {
    return at::empty(shape, at::TensorOptions(device).dtype(type));
  }

  /// To the start of `target` (uint8), without a wait.
  static void copy(std::span<const std::byte> source, const at::Tensor& target) {
    upload_into(target.narrow(0, 0, std::ssize(source)),
                at::from_blob(const_cast<std::byte*>(source.data()), {std::ssize(source)}, at::kByte));
  }

  template <class Item>
  at::Tensor upload(const std::vector<Item>& items) const {
    const std::span<const std::byte> source = std::as_bytes(std::span(items));
    at::Tensor target = empty({std::ssize(source)}, at::kByte);
    if (!source.empty()) copy(source, target);
    return target;
  }

  c10::DeviceGuard guard;
  at::Device device;
  launcher::Stream stream;
};

template <class Item>
const Item* items_in(const at::Tensor& uploaded) {
  return static_cast<const Item*>(uploaded.const_data_ptr());
}

inline launcher::Vectors vectors(const at::Tensor& tensor) {
  return {bytes(tensor), row_type(tensor.scalar_type()), tensor.stride(0), tensor.stride(1)};
}

inline launcher::Matrix matrix(const at::Tensor& tensor) {
  return {bytes(tensor), row_type(tensor.scalar_type()), tensor.size(0), tensor.size(1)};
}

}  // namespace kvpress::ops::cuda
