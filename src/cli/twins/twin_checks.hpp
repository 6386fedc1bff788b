#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops {

/// The public ops, with twins forbidden.
DeviceOps tuned_ops();

/// Compares kernels on `device` with their twins on the CPU, on hard inputs: ties, infinities, empty heads, k of 0 and
/// of n, odd sizes, and NaN in the rows between heads. It throws an Error at the first difference.
struct TwinCheck {
  enum class Devices { all, cpu_only, gpu_only };
  using Run = void(const DeviceOps& kernels, at::Device device, uint64_t seed);

  std::string_view name;
  Run* run;
  Devices devices = Devices::all;

  bool has_kernels_on(at::DeviceType type) const {
    return devices != (type == at::kCPU ? Devices::gpu_only : Devices::cpu_only);
  }
};

std::span<const TwinCheck> twin_checks();

// What the files beside this one add to that list.
TwinCheck::Run check_decode_attention, check_ragged_prefill, check_sealed_parts, check_extreme_codes,
    check_received_attention, check_tensor_core_scoring, check_prefill;
TwinCheck::Run check_unpacking, check_merging, check_cascade;
TwinCheck::Run check_linear, check_packed_products;
TwinCheck::Run check_layer_kernels, check_decode_table, check_sampling, check_quantizing, check_row_copies,
    check_batch_edits;

}  // namespace kvpress::ops
