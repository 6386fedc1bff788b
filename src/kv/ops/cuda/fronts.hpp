#pragma once

#include "ops/cuda/scope.hpp"
#include "ops/gpu_ops.hpp"

// What the files of this folder give backend().
namespace kvpress::ops::cuda {

// attention.cpp
at::Tensor attend(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                  const AttentionOptions& options);
std::unique_ptr<DecodeTable> make_decode_table();
PartList list_parts(std::span<const CachedHeads> sealed);
void launch_unpacking(std::span<const HeadRows> heads, const UnpackedRows& target);

// step_ops.cpp
const GpuOps& gpu_only_ops();
/// Without values and without a table.
launcher::HeadsJob heads_job(const at::Tensor& queries, const at::Tensor& keys, const detail::HeadTransform& transform);

}  // namespace kvpress::ops::cuda
