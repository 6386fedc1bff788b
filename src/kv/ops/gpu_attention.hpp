#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops {

/// attention() on a device that our CUDA kernels serve, for checked arguments. It chooses each sequence's route.
at::Tensor gpu_attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                         const AttentionOptions& options);

}  // namespace kvpress::ops
