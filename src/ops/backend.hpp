#pragma once

#include <string_view>

namespace kvpress::ops {

/// Whether the front of `op` should call its kernel and not its twin, given active_kernels().
bool use_kernel(std::string_view op, bool kernel_exists);

}  // namespace kvpress::ops
