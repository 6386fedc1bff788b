#include "kernels.hpp"
#include "platform.cuh"

namespace kvpress::cuda {
namespace {

/// It is compiled like all the others, so a device that can load it can load them.
__global__ void do_nothing() {}

}  // namespace

const char* kernel_fault() { return loading_fault(do_nothing); }

int64_t free_bytes() { return free_device_bytes(); }

int64_t multiprocessor_count() { return multiprocessors(); }

}  // namespace kvpress::cuda
