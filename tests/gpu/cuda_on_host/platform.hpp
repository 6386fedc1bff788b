#pragma once

#include <c10/util/Half.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <kvpress/ops/row_format.hpp>
#include <utility>
#include <vector>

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
#define __syncthreads() ::kvpress::emulator::barrier({__LINE__, __FILE__})
#define threadIdx ::kvpress::emulator::thread_index
#define blockIdx ::kvpress::emulator::block_index

namespace kvpress::cuda {

using dim3 = emulator::Index;
using std::isfinite;
using std::isnan;

template <class T>
[[gnu::always_inline]] inline T shuffle(T value, int source) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(bits, source);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline T __shfl_up_sync(unsigned /*all_lanes*/, T value, unsigned distance) {
  return shuffle(value, static_cast<int>(threadIdx.x % 32 - distance));
}

template <class T>
[[gnu::always_inline]] inline T __shfl_xor_sync(unsigned /*all_lanes*/, T value, int distance) {
  return shuffle(value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

inline void __syncwarp() { emulator::shuffle(0, 0); }
inline bool __any_sync(unsigned /*all_lanes*/, bool holds) { return emulator::any_lane(holds); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline unsigned atomicAdd(unsigned* sum, unsigned value) { return std::exchange(*sum, *sum + value); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t bits) {
  return (uint64_t{high} << 32 | low) >> bits % 32;
}
inline float __fmul_rn(float a, float b) { return a * b; }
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

/// Where the numbers lie is from the PTX manual, "Matrix Fragments for mma.m16n8k16 with floating point type". The
/// first lane to go on does the work of all.
template <RowType Type>
void add_tensor_product(const uint32_t (&left)[4], const uint32_t (&right)[2], float (&sums)[4]) {
  struct Fragments {
    const uint32_t* left;
    const uint32_t* right;
    float* sums;
    bool is_done;
  };
  Fragments own{left, right, sums, false};
  emulator::shuffle(std::bit_cast<uint64_t>(&own), 0);
  if (own.is_done) return;
  const auto of_lane = [](int lane) { return std::bit_cast<Fragments*>(emulator::shuffled_by(lane)); };
  const auto element = [](const uint32_t* words, int i) {
    const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
    return Type == RowType::bfloat16 ? __uint_as_float(uint32_t{bits} << 16) : half_to_float(bits);
  };
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& held = *of_lane(lane);
    const int pair = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) a[lane / 4 + (i & 2) * 4][pair + i % 2 + (i & 4) * 2] = element(held.left, i);
    for (int i = 0; i < 4; ++i) b[pair + i % 2 + (i & 2) * 4][lane / 4] = element(held.right, i);
  }
  float c[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) of_lane(lane)->sums[i] += c[lane / 4 + (i & 2) * 4][lane % 4 * 2 + i % 2];
    of_lane(lane)->is_done = true;
  }
}

inline uint32_t transposed(uint32_t pair) {
  emulator::shuffle(pair, 0);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const auto of_row = [&](int row) { return emulator::shuffled_by(4 * row + lane / 8) >> lane / 4 % 2 * 16 & 0xFFFF; };
  return of_row(lane % 4 * 2) | of_row(lane % 4 * 2 + 1) << 16;
}

inline uint32_t choose_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t chosen = 0;
  for (int i = 0; i < 4; ++i, choices >>= 4) {
    const uint32_t named = (uint64_t{high} << 32 | low) >> (choices & 7) * 8 & 0xFF;
    chosen |= ((choices & 8) == 0 ? named : (named >> 7) * 0xFF) << 8 * i;
  }
  return chosen;
}

inline uint32_t add_to_halves(uint32_t pair, float number) {
  const auto sum = [&](uint16_t bits) { return uint32_t{float_to_half(half_to_float(bits) + number)}; };
  return sum(pair) | sum(pair >> 16) << 16;
}

/// Each thread's copies, by group. One happens as late as it may, and spoils its target as early.
struct StartedCopy {
  std::byte* to;
  const std::byte* from;
  int bytes;
  int64_t group;
};
struct StartedCopies {
  std::vector<StartedCopy> copies;
  int64_t groups = 0;  ///< That are complete
};
inline StartedCopies& started_copies() {
  static std::vector<StartedCopies> of_threads(1024);
  return of_threads[threadIdx.x];
}

inline void start_copy(std::byte* shared, const std::byte* from, int bytes) {
  if ((std::bit_cast<uintptr_t>(shared) | std::bit_cast<uintptr_t>(from)) % 16 != 0) std::abort();
  std::memset(shared, 0xFF, 16);
  started_copies().copies.push_back({shared, from, bytes, started_copies().groups});
}

inline void group_copies() { ++started_copies().groups; }

template <int Pending>
void await_copies() {
  auto& [copies, groups] = started_copies();
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < groups - Pending; ++copy) std::memcpy(copy->to, copy->from, copy->bytes);
  copies.erase(copies.begin(), copy);
}

inline void note_scalar_pairs(int64_t pairs) {
  if (threadIdx.x == 0) emulator::device().note_scalar_pairs(pairs);
}

/// Few, so that small inputs also get shares above the least size.
inline int multiprocessors() { return 1; }
inline const char* loading_fault(void (* /*kernel*/)()) { return emulator::device().loading_fault(); }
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
