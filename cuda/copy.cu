// Many small copies in one launch, for a cache that moves to new memory.
#include "common.cuh"

namespace kvpress::cuda {
namespace {

constexpr int copies_per_launch = 128;
constexpr int64_t bytes_per_block = 1 << 14;

__global__ void __launch_bounds__(block_threads)
    copy_ranges(const __grid_constant__ Table<ByteCopy, copies_per_launch> copies) {
  const ByteCopy copy = copies.items[blockIdx.y];
  const int64_t first = blockIdx.x * bytes_per_block;
  if (first >= copy.bytes) return;
  with_widest_word(Plane{copy.from, copy.to, copy.bytes}, [&](auto word) {
    using Word = decltype(word);
    constexpr int in_flight = 4;
    const auto* const from = reinterpret_cast<const Word*>(copy.from + first);
    auto* const to = reinterpret_cast<Word*>(copy.to + first);
    const int words = static_cast<int>(lesser(bytes_per_block, copy.bytes - first) / sizeof(Word));
    for (int own = static_cast<int>(threadIdx.x); own < words; own += in_flight * block_threads) {
      Word held[in_flight];
      for (int i = 0; i < in_flight; ++i) held[i] = from[lesser(own + i * block_threads, words - 1)];
      for (int i = 0; i < in_flight; ++i) {
        if (const int index = own + i * block_threads; index < words) to[index] = held[i];
      }
    }
  });
}

}  // namespace

void copy_bytes(std::span<const ByteCopy> copies, Stream stream) {
  for_tables<copies_per_launch>(copies, [&](const Table<ByteCopy, copies_per_launch>& table) {
    int64_t longest = 0;
    for (int i = 0; i < table.count; ++i) longest = std::max(longest, table.items[i].bytes);
    launch("copy_ranges", copy_ranges, grid_of(ceil_div(longest, bytes_per_block), table.count), block_threads, stream,
           table);
  });
}

}  // namespace kvpress::cuda
