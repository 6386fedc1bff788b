#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "ops/backend.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops::cpu {

constexpr int64_t rows_per_task = 64;

at::Tensor decode_rows(const at::Tensor& rows, RowFormat format) {
  const at::Tensor dense = rows.contiguous();
  std::vector<int64_t> shape = rows.sizes().vec();
  shape.back() = format.dim;
  at::Tensor output = cpu::empty(shape);
  const Rows all{bytes(dense), dense.numel() / format.bytes(), format};
  at::parallel_for(0, all.count, rows_per_task, [&](int64_t begin, int64_t end) {
    widen_rows(all.part(begin, end - begin), output.data_ptr<float>() + begin * format.dim);
  });
  return output;
}

void append(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position) {
  const Vectors new_keys = vectors(keys);
  const Vectors new_values = vectors(values);
  std::byte* const key_rows = bytes(cache.keys);
  std::byte* const value_rows = bytes(cache.values);
  auto* const positions = cache.positions.data_ptr<int32_t>();
  at::parallel_for(0, new_keys.tokens, rows_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t head = 0; head < new_keys.heads; ++head) {
        const int64_t row = cache.heads[head].end() + token;
        narrow_row(new_keys.at(token, head), cache.format, key_rows + row * cache.format.bytes());
        narrow_row(new_values.at(token, head), cache.format, value_rows + row * cache.format.bytes());
        positions[row] = static_cast<int32_t>(first_position + token);
      }
    }
  });
}

}  // namespace kvpress::ops::cpu
