#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops {

/// attention() on a device that our CUDA kernels serve, for checked arguments. Each sequence takes one fused call, ours
/// or ATen's, which reads all its heads where they lie. Only a quantized cache is copied.
at::Tensor gpu_attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                         const AttentionOptions& options);

}  // namespace kvpress::ops
