#pragma once

#include <algorithm>

#include "attention_table.hpp"
#include "kernels.hpp"
#include "platform.cuh"

namespace kvpress::cuda {

constexpr unsigned all_lanes = 0xFFFFFFFF;
constexpr int warp_lanes = 32;
constexpr int block_threads = 256;
constexpr float log2_e = 1.44269504089F;
/// The highest score of a softmax that has seen nothing. It is finite, so that such a one merges as 0 and not as NaN.
constexpr float no_score = -3e38F;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
__host__ __device__ constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__host__ __device__ constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

inline dim3 grid_of(int64_t x, int64_t y = 1) { return {static_cast<unsigned>(x), static_cast<unsigned>(y), 1}; }

/// Descriptors that travel as a kernel's argument, which needs no copy to the device and no pinned memory.
template <class Item, int Capacity = 64>
struct Table {
  int count;
  int64_t first;  ///< The index of items[0] among all.
  Item items[Capacity];
};

template <int Capacity = 64, class Item, class Visit>
void for_tables(std::span<const Item> all, const Visit& visit) {
  static_assert(sizeof(Table<Item, Capacity>) <= 3700, "a kernel's arguments may take 4 KiB in all");
  for (size_t first = 0; first < all.size(); first += Capacity) {
    Table<Item, Capacity> table{
        static_cast<int>(std::min<size_t>(Capacity, all.size() - first)), static_cast<int64_t>(first), {}};
    std::copy_n(all.begin() + static_cast<int64_t>(first), table.count, table.items);
    visit(table);
  }
}

template <class Item>
__device__ const Item* items_of(const AttentionTable* table, TableArray<Item> array) {
  return reinterpret_cast<const Item*>(reinterpret_cast<const std::byte*>(table) + array.offset);
}

/// The last of `count` rising values that is at most `target`; value(0) must be.
template <class Value>
__device__ int last_at_most(int count, int64_t target, const Value& value) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (value(middle) <= target) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class T>
struct Prefix {
  T before;  ///< The sum over the earlier threads.
  T total;
};

/// All `Threads` threads of the block must call it.
template <int Threads = block_threads, class T>
__device__ Prefix<T> block_prefix(T value) {
  __shared__ T warp_totals[Threads / warp_lanes];
  const unsigned lane = threadIdx.x % warp_lanes;
  const unsigned warp = threadIdx.x / warp_lanes;
  T running = value;
  for (unsigned distance = 1; distance < warp_lanes; distance *= 2) {
    const T earlier = __shfl_up_sync(all_lanes, running, distance);
    running += lane >= distance ? earlier : 0;
  }
  if (lane == warp_lanes - 1) warp_totals[warp] = running;
  __syncthreads();
  Prefix<T> prefix{running - value, 0};
  for (unsigned other = 0; other < Threads / warp_lanes; ++other) {
    prefix.before += other < warp ? warp_totals[other] : 0;
    prefix.total += warp_totals[other];
  }
  __syncthreads();  // The next call writes the totals again.
  return prefix;
}

/// Over each run of `Lanes` neighbours in a warp. All of them get the result.
template <int Lanes = warp_lanes, class T>
__device__ T lane_sum(T value) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

template <int Lanes = warp_lanes, class T>
__device__ T lane_max(T value) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value = greater(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

/// A whole number that orders floats. NaN is above infinity, and −0 equals +0.
__device__ inline uint32_t rank_bits(float value) {
  if (isnan(value)) return 0xFFFFFFFF;
  const uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

struct alignas(16) Word16 {
  uint32_t parts[4];
};

/// Calls copy(Word{}) with the widest word that a plane's rows allow.
template <class Copy>
__device__ void with_widest_word(const Plane& plane, const Copy& copy) {
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(plane.rows) | reinterpret_cast<uintptr_t>(plane.compacted) | plane.row_bytes;
  if (bits % 16 == 0) return copy(Word16{});
  if (bits % 4 == 0) return copy(uint32_t{});
  copy(uint8_t{});
}

}  // namespace kvpress::cuda
