#pragma once

#include <string>

namespace kvpress::ops {

/// Every op validates its arguments and then runs either a tuned kernel or its twin, made of plain ATen calls.
enum class Kernels {
  automatic,  ///< A kernel where the device and types have one, else the twin.
  reference,  ///< Always the twin.
  tuned,      ///< Always a kernel: an op that has none for its arguments throws.
};

/// The innermost KernelScope of this thread, else the environment variable KVPRESS_KERNELS, else `automatic`.
Kernels active_kernels();

/// Chooses the kernels for this thread while it lives.
class KernelScope {
 public:
  explicit KernelScope(Kernels kernels);
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

 private:
  Kernels previous_;
};

/// The instruction set that the CPU kernels chose at run time, such as "AVX2".
std::string cpu_target();

}  // namespace kvpress::ops
