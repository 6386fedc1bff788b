#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops {

/// attention() on a device that our CUDA kernels serve, for checked arguments. Fused calls, ours or ATen's, read all
/// heads of a part where they lie. Only quantized parts are copied.
at::Tensor gpu_attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                         const AttentionOptions& options);

}  // namespace kvpress::ops
