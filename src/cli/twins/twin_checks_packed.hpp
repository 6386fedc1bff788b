#pragma once

#include "ops/backend.hpp"

namespace kvpress::ops {

void check_packed_products(const DeviceOps& kernels, at::Device device, uint64_t seed);

}  // namespace kvpress::ops
