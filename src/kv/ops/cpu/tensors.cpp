#include "ops/cpu/tensors.hpp"

#include <ATen/EmptyTensor.h>

#include <cstdlib>

namespace kvpress::ops::cpu {
namespace {

/// Aligns by hand. LibTorch's posix_memalign cannot reuse a freed block for a request of the same size, so a prefill's
/// activations would spread over hundreds of megabytes of heap.
class ReusingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    constexpr size_t alignment = 64;
    auto* const block = static_cast<std::byte*>(std::malloc(size + alignment));
    if (block == nullptr) throw std::bad_alloc();
    return {block + -reinterpret_cast<uintptr_t>(block) % alignment, block, std::free, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

at::Tensor empty(at::IntArrayRef shape, at::ScalarType type) {
  static ReusingAllocator allocator;
  return at::Tensor(
      at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), type, std::nullopt));
}

}  // namespace kvpress::ops::cpu
