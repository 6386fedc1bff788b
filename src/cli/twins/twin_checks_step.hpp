#pragma once

#include "ops/backend.hpp"

// The comparisons for GpuOps, which `kernels` must have.
namespace kvpress::ops {

void check_layer_kernels(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_decode_table(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_sampling(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_quantizing(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_row_copies(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_batch_edits(const DeviceOps& kernels, at::Device device, uint64_t seed);

}  // namespace kvpress::ops
