#include "cli/host/diagnosis.hpp"

#include "cli/twins/twin_checks.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress::detail {
namespace {

std::string fault_of(const ops::TwinCheck& check, at::Device device) {
  try {
    for (uint64_t seed = 0; seed < 3; ++seed) check.run(ops::tuned_ops(), device, seed);
    return "";
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    return reason.substr(0, reason.find('\n'));
  }
}

}  // namespace

bool has_cuda_kernels() { return ops::cuda::backend() != nullptr; }

std::string kernel_fault(c10::Device gpu) {
  const char* const fault = ops::cuda::kernel_fault(gpu);
  return fault != nullptr ? fault : "";
}

int64_t free_gpu_bytes(c10::Device gpu) { return ops::cuda::backend()->free_bytes(gpu); }

std::vector<KernelVerdict> check_kernels(c10::Device device) {
  if (std::string fault = kernel_fault(device); !fault.empty()) return {{"all", std::move(fault)}};
  std::vector<KernelVerdict> verdicts;
  for (const ops::TwinCheck& check : ops::twin_checks()) {
    if (check.has_kernels_on(device.type())) verdicts.push_back({std::string(check.name), fault_of(check, device)});
  }
  return verdicts;
}

}  // namespace kvpress::detail
