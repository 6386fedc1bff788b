#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// ATen's attention ops for packed sequences, which have no CPU kernels. They take host tensors from `stack`, and throw
// where the real ones would throw, read out of bounds or leave work undone.
namespace kvpress::pretend_gpu {

/// _flash_attention_forward
void flash_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack);
/// _efficient_attention_forward
void efficient_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace kvpress::pretend_gpu
