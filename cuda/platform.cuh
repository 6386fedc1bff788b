#pragma once

// All that differs between nvcc and the emulator that the tests run the same kernels under.
#ifndef __CUDACC__
#include "cuda_on_host/platform.hpp"
#else

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <kvpress/core/error.hpp>
#include <string>

#include "kernels.hpp"

// The host's headers use CUDA's own name as an attribute.
#define KVPRESS_NOT_INLINED __noinline__

namespace kvpress::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error(std::string("CUDA failed in ") + what + ": " + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), dim3 grid, unsigned threads, Stream stream,
            const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  kernel<<<grid, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError(), name);
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

/// Null if the current device can load `kernel`.
inline const char* loading_fault(void (*kernel)()) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();                                                             // Or the next launch would report it.
  if (status == cudaErrorMemoryAllocation) check(status, "loading the kernels");  // That may pass.
  return cudaGetErrorString(status);
}

inline int64_t free_device_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<int64_t>(free);
}

/// One instruction. Results below 2^-126 become 0.
__device__ inline float quick_exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

/// 16 aligned bytes that no thread of this launch writes.
__device__ inline void read_only(const void* address, uint32_t (&words)[4]) {
  const uint4 loaded = __ldg(static_cast<const uint4*>(address));
  words[0] = loaded.x;
  words[1] = loaded.y;
  words[2] = loaded.z;
  words[3] = loaded.w;
}

/// Adds a warp's product of a 16 × 16 and a 16 × 8 matrix of a 16-bit type to its 16 × 8 `sums`, on tensor cores. The
/// lanes hold them as PTX's mma.m16n8k16 prescribes.
template <RowType Type>
__device__ void add_tensor_product(const uint32_t (&left)[4], const uint32_t (&right)[2], float (&sums)[4]) {
#define KVPRESS_MMA(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
               "{%0, %1, %2, %3};"                                          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (Type == RowType::bfloat16) {
    KVPRESS_MMA("bf16");
  } else {
    KVPRESS_MMA("f16");
  }
#undef KVPRESS_MMA
}

/// Of an 8 × 8 matrix of 16-bit numbers, of which each lane holds two neighbours.
__device__ inline uint32_t transposed(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

/// The bytes of `low` and `high` that the low three bits of the first four nibbles of `choices` name. If a nibble's
/// fourth bit is set, its byte is filled with the highest bit of the one named.
__device__ inline uint32_t choose_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t chosen;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(choices));
  return chosen;
}

/// Adds `number` to both float16 numbers of `pair`.
__device__ inline uint32_t add_to_halves(uint32_t pair, float number) {
  const __half2 sum = __hadd2(reinterpret_cast<const __half2&>(pair), __float2half2_rn(number));
  return reinterpret_cast<const uint32_t&>(sum);
}

/// Starts to copy up to 16 bytes to shared memory. Both addresses are multiples of 16.
__device__ inline void start_copy(std::byte* shared, const std::byte* from, int bytes) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// Makes a group, which may be empty, of the copies that this thread has started since the last.
__device__ inline void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the newest `Pending`.
template <int Pending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// For the emulator to count: this block scored so many pairs of a query and a key without tensor cores.
__device__ inline void note_scalar_pairs(int64_t /*pairs*/) {}

__device__ inline float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
__device__ inline uint16_t float_to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }

}  // namespace kvpress::cuda
#endif
