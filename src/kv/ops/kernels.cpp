#include <cstdlib>
#include <kvpress/ops/kernels.hpp>
#include <optional>
#include <string_view>

#include "core/fail.hpp"
#include "ops/backend.hpp"
#include "ops/cpu/kernels/kernels.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress::ops {
namespace {

Kernels kernels_from_environment() {
  const char* const variable = std::getenv("KVPRESS_KERNELS");
  const std::string_view name = variable != nullptr ? variable : "";
  if (name.empty() || name == "automatic") return Kernels::automatic;
  if (name == "reference") return Kernels::reference;
  if (name == "tuned") return Kernels::tuned;
  kvpress::detail::fail("KVPRESS_KERNELS must be automatic, reference or tuned, but is '{}'", name);
}

Kernels& thread_kernels() {
  thread_local Kernels kernels = kernels_from_environment();
  return kernels;
}

}  // namespace

Kernels active_kernels() { return thread_kernels(); }

KernelScope::KernelScope(Kernels kernels) : previous_(std::exchange(thread_kernels(), kernels)) {}
KernelScope::~KernelScope() { thread_kernels() = previous_; }

std::string cpu_target() { return cpu::target_name(); }

bool use_kernel(std::string_view op, bool kernel_exists) {
  const Kernels kernels = active_kernels();
  if (kernels == Kernels::tuned && !kernel_exists) {
    kvpress::detail::fail<Error>("{} has no tuned kernel for this device and these types", op);
  }
  return kernel_exists && kernels != Kernels::reference;
}

const GpuOps* gpu_ops_for(at::Device device, bool fit) {
  return fit && cuda::serves(device) && active_kernels() != Kernels::reference ? cuda::backend()->ops.gpu_only
                                                                               : nullptr;
}

const DeviceOps& ops_for(std::string_view op, const at::Tensor& input, bool fit) {
  static constexpr DeviceOps on_cpu{
      cpu::select,       cpu::compact, cpu::select_and_compact, cpu::masked_key_indices, cpu::evict_tail,
      cpu::rank_of_last, cpu::append,  cpu::attention,          cpu::received_attention};
  static constexpr DeviceOps twins{reference::select,
                                   reference::compact,
                                   reference::select_and_compact,
                                   reference::masked_key_indices,
                                   reference::evict_tail,
                                   reference::rank_of_last,
                                   reference::append,
                                   reference::attention,
                                   reference::received_attention};
  if (!use_kernel(op, fit && (input.is_cpu() || cuda::serves(input)))) return twins;
  return input.is_cpu() ? on_cpu : cuda::backend()->ops;
}

}  // namespace kvpress::ops
