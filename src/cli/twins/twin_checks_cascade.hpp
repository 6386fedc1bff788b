#pragma once

#include "ops/backend.hpp"

// Each is a TwinCheck::run.
namespace kvpress::ops {

void check_unpacking(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_merging(const DeviceOps& kernels, at::Device device, uint64_t seed);
/// Those two around ATen's fused attention: shared and split parts, biases, and the widest heads.
void check_cascade(const DeviceOps& kernels, at::Device device, uint64_t seed);

}  // namespace kvpress::ops
