#pragma once

#include <c10/util/Half.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "cuda_on_host/emulator.hpp"

// What cuda/platform.cuh and nvcc give the kernels, on top of the emulator.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are CUDA's names.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define KVPRESS_NOT_INLINED
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() ::kvpress::emulator::barrier(__FILE__, __LINE__)
#define threadIdx ::kvpress::emulator::thread_index()
#define blockIdx ::kvpress::emulator::block_index()

namespace kvpress::cuda {

using dim3 = emulator::Index;
using std::isfinite;
using std::isnan;

template <class T>
T shuffle(T value, int source) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(bits, source);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_up_sync(unsigned /*all_lanes*/, T value, unsigned distance) {
  return shuffle(value, static_cast<int>(threadIdx.x % 32 - distance));
}

template <class T>
T __shfl_xor_sync(unsigned /*all_lanes*/, T value, int distance) {
  return shuffle(value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

inline bool __any_sync(unsigned /*all_lanes*/, bool holds) { return emulator::any_lane(holds); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline unsigned atomicAdd(unsigned* sum, unsigned value) { return std::exchange(*sum, *sum + value); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

inline float quick_exp2(float power) { return power < -126 ? 0 : std::exp2(power); }

inline void read_only(const void* address, uint32_t (&words)[4]) {
  struct alignas(16) Aligned {
    uint32_t words[4];
  };
  const Aligned loaded = *static_cast<const Aligned*>(address);
  std::memcpy(words, loaded.words, sizeof words);
}

inline float half_to_float(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
inline uint16_t float_to_half(float value) { return c10::Half(value).x; }

/// Few, so that small inputs also get shares above the least size.
inline int multiprocessors() { return 1; }
inline int compute_capability() { return 9; }
inline int64_t free_device_bytes() { return emulator::device().free_bytes(); }

template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), dim3 grid, unsigned threads, void* /*stream*/,
            const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  if (grid.x == 0 || grid.y == 0) return;
  // By value, as CUDA takes them: a graph runs the launch again later.
  emulator::launch(name, grid, threads, [=] { kernel(arguments...); });
}

}  // namespace kvpress::cuda
