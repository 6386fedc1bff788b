#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

// What this build can do on this machine.
namespace kvpress::detail {

/// False if the library was built without nvcc.
bool has_cuda_kernels();
/// Why `gpu` cannot run the kernels that were built. Empty if it can.
std::string kernel_fault(c10::Device gpu);
/// Needs kernels that it can run.
int64_t free_gpu_bytes(c10::Device gpu);

struct KernelVerdict {
  std::string kernel;
  std::string fault;  ///< Empty if it agrees with its twin.
};

/// Compares each kernel of the device with its twin, on a few sets of hard inputs.
std::vector<KernelVerdict> check_kernels(c10::Device device);

}  // namespace kvpress::detail
