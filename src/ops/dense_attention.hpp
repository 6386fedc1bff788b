#pragma once

#include <kvpress/ops/attention.hpp>

// A first prefill, by scaled_dot_product_attention, which chooses among cuDNN and LibTorch's own kernels.
namespace kvpress::ops {

/// Whether the sequence has nothing but its own tokens, as plain rows without a bias, in evenly spaced heads.
bool is_first_prefill(const AttentionSequence& sequence);

/// As attention(), for such a sequence and no window.
at::Tensor attend_densely(const at::Tensor& queries, const CachedHeads& cache, double scale);

/// The same for a 16-bit cache, but undefined where that fails, as when cuDNN cannot find NVRTC to compile with. A
/// failure takes long, so it does not try again.
at::Tensor try_to_attend_densely(const at::Tensor& queries, const CachedHeads& cache, double scale);

}  // namespace kvpress::ops
