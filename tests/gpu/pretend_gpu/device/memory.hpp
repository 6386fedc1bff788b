#pragma once

#include <c10/core/Allocator.h>

// Device memory. Its addresses fault when the host follows them, and each new block starts with all bits set, which is
// NaN in every floating type. ATen's CPU kernels reach it through a second mapping of the same pages.
namespace kvpress::pretend_gpu {

/// Allocates on the current device.
c10::Allocator& allocator();
/// A new block on the current device, which starts with a copy of the host's `bytes`.
c10::DataPtr allocate_copy(const void* from, size_t bytes);
int64_t free_bytes();

/// Host memory that a copy need not wait for.
c10::Allocator& pinned_allocator();

/// Where the host can reach a device's address. Null stays null.
void* host_address(const void* device_address);

/// While it lives, the current device's addresses can be followed, as by a kernel. Other devices' still fault.
/// Within another one it costs nothing. Its owner holds exclusive().
class KernelAccess {
 public:
  KernelAccess();
  KernelAccess(const KernelAccess&) = delete;
  KernelAccess& operator=(const KernelAccess&) = delete;
  ~KernelAccess();
};

}  // namespace kvpress::pretend_gpu
