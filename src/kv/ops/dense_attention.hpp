#pragma once

#include <kvpress/ops/attention.hpp>

// A first prefill, by scaled_dot_product_attention, which chooses among cuDNN and LibTorch's own kernels.
namespace kvpress::ops {

/// cuDNN is the quickest on an H100, but plans for about 0.4 s for each new shape. Only a long prefill earns that back.
constexpr int64_t least_cudnn_tokens = 32768;

/// Whether the sequence has nothing but its own tokens, as plain rows without a bias, in evenly spaced heads.
bool is_first_prefill(const AttentionSequence& sequence);

/// As attention(), for such a sequence and no window.
at::Tensor attend_densely(const at::Tensor& queries, const CachedHeads& cache, double scale);

/// The same for a 16-bit cache, but undefined where that fails, as when cuDNN cannot find NVRTC to compile with. A
/// failure takes long, so it does not try again.
at::Tensor try_to_attend_densely(const at::Tensor& queries, const CachedHeads& cache, double scale);
/// Whether that has happened in this process.
bool has_cudnn_failed();

}  // namespace kvpress::ops
