#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace kvpress::pretend_gpu {

/// _flash_attention_forward for packed sequences, which has no CPU kernel. It takes host tensors from `stack`, and
/// throws where the real one would throw, read out of bounds or leave work undone.
void flash_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace kvpress::pretend_gpu
