#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/attention.hpp>
#include <kvpress/ops/linear.hpp>
#include <kvpress/ops/select.hpp>
#include <kvpress/ops/threshold.hpp>
#include <string_view>

// What stands behind the fronts. Arguments are checked, and have the meaning that the public headers give them.
namespace kvpress::ops {

/// Whether the front of `op` should call its kernel and not its twin, given active_kernels().
bool use_kernel(std::string_view op, bool kernel_exists);

using Planes = std::span<const at::Tensor>;
using Heads = std::span<const Segment>;

int64_t total_length(Heads heads);
/// Uninitialised planes like `planes`, with `rows` rows.
std::vector<at::Tensor> empty_planes(Planes planes, int64_t rows);
/// What `top` keeps over all heads.
int64_t total_kept(const TopK& top);

/// `output` if it is defined, else new memory of [the input's tokens, width] with the input's type and device.
at::Tensor or_new(const at::Tensor& output, const at::Tensor& input, int64_t width);
/// `result`, or if `output` is defined, that with a copy of it.
inline at::Tensor moved_into(const at::Tensor& output, const at::Tensor& result) {
  return output.defined() ? output.copy_(result) : result;
}

inline std::byte* bytes(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

inline int64_t row_bytes(const at::Tensor& plane) {
  return c10::multiply_integers(plane.sizes().slice(1)) * plane.element_size();
}

/// What received attention makes of the weights that a key gets from several queries.
enum class Gather { sum, peak };

struct GpuOps;

/// The ops that every kind of device has kernels for.
struct DeviceOps {
  Selected (*select)(const TopK& top);
  Compacted (*compact)(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack);
  Compacted (*select_and_compact)(Planes planes, const TopK& top, int64_t slack);
  MaskedKeys (*masked_key_indices)(const at::Tensor& scores, float threshold);
  void (*evict_tail)(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked);
  at::Tensor (*rank_of_last)(const at::Tensor& scores, Heads heads);
  void (*append)(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position);
  at::Tensor (*attention)(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                          const AttentionOptions& options);
  at::Tensor (*received_attention)(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                                   const AttentionOptions& options, Gather gather);
  const GpuOps* gpu_only = nullptr;
};

/// The kernels of `input`'s device if they should run, else the twins. `fit` says whether they can take the arguments.
const DeviceOps& ops_for(std::string_view op, const at::Tensor& input, bool fit = true);

/// Plain ATen, for any device.
namespace reference {
void append(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position);
at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options);
at::Tensor received_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                              const AttentionOptions& options, Gather gather);
Selected select(const TopK& top);
Compacted compact(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack);
Compacted select_and_compact(Planes planes, const TopK& top, int64_t slack);
MaskedKeys masked_key_indices(const at::Tensor& scores, float threshold);
void evict_tail(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked);
at::Tensor rank_of_last(const at::Tensor& scores, Heads heads);
}  // namespace reference

namespace cpu {
at::Tensor decode_rows(const at::Tensor& rows, RowFormat format);
void append(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position);
at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options);
at::Tensor received_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                              const AttentionOptions& options, Gather gather);
Selected select(const TopK& top);
Compacted compact(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack);
Compacted select_and_compact(Planes planes, const TopK& top, int64_t slack);
MaskedKeys masked_key_indices(const at::Tensor& scores, float threshold);
void evict_tail(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked);
at::Tensor rank_of_last(const at::Tensor& scores, Heads heads);
}  // namespace cpu

}  // namespace kvpress::ops
