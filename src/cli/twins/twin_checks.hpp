#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops {

/// The public ops, with twins forbidden.
DeviceOps tuned_ops();

/// Compares kernels on `device` with their twins on the CPU, on hard inputs: ties, infinities, empty heads, k of 0 and
/// of n, odd sizes, and NaN in the rows between heads. It throws an Error at the first difference.
struct TwinCheck {
  enum class Devices { all, cpu_only, gpu_only };

  std::string_view name;
  void (*run)(const DeviceOps& kernels, at::Device device, uint64_t seed);
  Devices devices = Devices::all;

  bool has_kernels_on(at::DeviceType type) const {
    return devices != (type == at::kCPU ? Devices::gpu_only : Devices::cpu_only);
  }
};

std::span<const TwinCheck> twin_checks();

}  // namespace kvpress::ops
