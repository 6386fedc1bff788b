#pragma once

#include "ops/backend.hpp"

// Each is a TwinCheck::run.
namespace kvpress::ops {

void check_decode_attention(const DeviceOps& kernels, at::Device device, uint64_t seed);
/// Several tokens over heads of unequal length, by each route that a GPU has for them.
void check_ragged_prefill(const DeviceOps& kernels, at::Device device, uint64_t seed);
/// Tables of parts with their own types and biases, in batches that mix them, by each route that a GPU has.
void check_sealed_parts(const DeviceOps& kernels, at::Device device, uint64_t seed);
/// Long quantized heads, with queries, values and biases far beyond the range of the 16-bit types that tensor cores
/// take.
void check_extreme_codes(const DeviceOps& kernels, at::Device device, uint64_t seed);
void check_received_attention(const DeviceOps& kernels, at::Device device, uint64_t seed);
/// The same for queries of 16 bits.
void check_tensor_core_scoring(const DeviceOps& kernels, at::Device device, uint64_t seed);
/// The CPU's kernels, in every row format.
void check_prefill(const DeviceOps& kernels, at::Device device, uint64_t seed);

}  // namespace kvpress::ops
