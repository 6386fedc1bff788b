#include "floats.cuh"

namespace kvpress::cuda {
namespace {

constexpr int append_threads = 128;

__global__ void append_rows(const __grid_constant__ Table<CacheHead> heads, RowFormat format, Vectors keys,
                            Vectors values, int64_t first_position) {
  const CacheHead head = heads.items[blockIdx.y];
  const int64_t token = blockIdx.x;
  const auto copy = [&](const Vectors& from, std::byte* rows) {
    const int64_t start = token * from.token_stride + (heads.first + blockIdx.y) * from.head_stride;
    for (int64_t channel = threadIdx.x; channel < format.dim; channel += append_threads) {
      store_float(rows, format.type, token * format.dim + channel, load_float(from.data, from.type, start + channel));
    }
  };
  copy(keys, head.keys);
  copy(values, head.values);
  if (threadIdx.x == 0) head.positions[token] = static_cast<int32_t>(first_position + token);
}

}  // namespace

void append(std::span<const CacheHead> heads, RowFormat format, const Vectors& keys, const Vectors& values,
            int64_t tokens, int64_t first_position, Stream stream) {
  for_tables(heads, [&](const Table<CacheHead>& table) {
    launch("append_rows", append_rows, grid_of(tokens, table.count), append_threads, stream, table, format, keys,
           values, first_position);
  });
}

}  // namespace kvpress::cuda
