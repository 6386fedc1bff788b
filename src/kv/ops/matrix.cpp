#include "ops/matrix.hpp"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <kvpress/core/upload.hpp>

#include "ops/cpu/kernels/parallel.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops {
namespace {

at::ScalarType scalar_type_of(WeightType type) {
  if (type == WeightType::bfloat16) return at::kBFloat16;
  return type == WeightType::float16 ? at::kHalf : at::kFloat;
}

}  // namespace

WeightType weight_type(at::ScalarType type) {
  if (type == at::kBFloat16) return WeightType::bfloat16;
  return type == at::kHalf ? WeightType::float16 : WeightType::float32;
}

Matrix::Matrix(at::Tensor memory, WeightType type, int64_t rows, int64_t columns)
    : data_(std::move(memory)), panels_{bytes(data_), type, rows, columns} {}

int64_t Matrix::packed_bytes(WeightType type, int64_t rows, int64_t columns) {
  return cpu::ceil_div(rows, panel_rows) * layout_of(type).panel_bytes(columns);
}

bool Matrix::fill(int64_t first_row, const StoredMatrix& source) const {
  const cpu::Panels target{panels_.panel(first_row / panel_rows), panels_.type, source.rows(), panels_.columns};
  const at::Tensor stored = (source.blocks ? source.data : source.data.to(scalar_type_of(target.type))).contiguous();
  if (!source.blocks && layout_of(target.type).is_quantized())
    return cpu::quantize_rows(stored.const_data_ptr<float>(), target, at::get_num_threads());
  cpu::pack_rows(bytes(stored), target, at::get_num_threads());
  return true;
}

at::Tensor Matrix::dense(at::ScalarType type) const {
  if (!is_packed()) return data_.to(type);
  at::Tensor result = cpu::empty({rows(), panels_.columns}, type);
  // In slabs, so that the float32 copy stays small.
  const int64_t slab_rows = cpu::round_up(cpu::ceil_div(int64_t{1} << 20, panels_.columns), panel_rows);
  const at::Tensor slab = cpu::empty({std::min(slab_rows, rows()), panels_.columns});
  auto* const floats = slab.data_ptr<float>();
  for (int64_t first = 0; first < rows(); first += slab_rows) {
    const int64_t count = std::min(slab_rows, rows() - first);
    at::parallel_for(0, count, 4 * panel_rows, [&](int64_t begin, int64_t end) {
      cpu::unpack_rows(panels_, first + begin, end - begin, floats + begin * panels_.columns);
    });
    result.narrow(0, first, count).copy_(slab.narrow(0, 0, count));
  }
  return result;
}

at::Tensor Matrix::look_up(std::span<const TokenId> tokens, at::ScalarType type) const {
  if (!is_packed())
    return data_.index_select(0, upload(at::tensor(at::ArrayRef(tokens.data(), tokens.size())), device())).to(type);
  const at::Tensor result = cpu::empty({std::ssize(tokens), panels_.columns});
  auto* const floats = result.data_ptr<float>();
  at::parallel_for(0, std::ssize(tokens), 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) cpu::unpack_rows(panels_, tokens[i], 1, floats + i * panels_.columns);
  });
  return result.to(type);
}

}  // namespace kvpress::ops
