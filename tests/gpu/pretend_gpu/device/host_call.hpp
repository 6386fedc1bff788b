#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <span>

namespace kvpress::pretend_gpu {

/// Counts a tensor that has just got device memory of its own, and returns it.
at::Tensor noted(at::Tensor fresh);

/// One op on device tensors, carried out by a CPU kernel. It lends the kernel host tensors over the same memory, and
/// refuses the arguments that CUDA refuses.
class HostCall {
 public:
  /// Replaces the op's arguments on `stack` with what a CPU kernel takes.
  HostCall(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

  /// The arguments, or after the kernel has run, the results.
  std::span<c10::IValue> values() const { return std::span(stack_).subspan(first_); }
  /// Replaces the kernel's results on the stack with device tensors.
  void finish();

 private:
  struct Loan {
    at::Tensor on_device;
    at::Tensor on_host;
  };

  void lend(c10::IValue& argument, bool is_written);
  at::Tensor lend(const at::Tensor& tensor, bool may_be_on_host);
  void use(c10::Device device);
  at::Tensor take_back(const at::Tensor& result) const;

  const std::string& name_;
  bool is_copy_;  ///< Copies are the only way between devices.
  torch::jit::Stack& stack_;
  size_t first_;
  std::optional<c10::Device> device_;
  c10::SmallVector<Loan, 6> loans_;
};

}  // namespace kvpress::pretend_gpu
