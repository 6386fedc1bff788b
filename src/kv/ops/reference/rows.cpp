#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "ops/backend.hpp"

namespace kvpress::ops::reference {

void append(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position) {
  const int64_t tokens = keys.size(0);
  const at::Tensor key_rows = ops::encode_rows(keys, cache.format);
  const at::Tensor value_rows = ops::encode_rows(values, cache.format);
  const at::Tensor positions = at::arange(first_position, first_position + tokens, cache.positions.options());
  for (int64_t h = 0; h < std::ssize(cache.heads); ++h) {
    const int64_t row = cache.heads[h].end();
    cache.keys.narrow(0, row, tokens).copy_(key_rows.select(1, h));
    cache.values.narrow(0, row, tokens).copy_(value_rows.select(1, h));
    cache.positions.narrow(0, row, tokens).copy_(positions);
  }
}

}  // namespace kvpress::ops::reference
