#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "ops/calibration.hpp"
#include "ops/checks.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops {
namespace {

at::ScalarType storage_type(RowFormat format) {
  if (format.quantized()) return at::kByte;
  return format.type == RowType::float32 ? at::kFloat : format.type == RowType::bfloat16 ? at::kBFloat16 : at::kHalf;
}

int64_t storage_width(RowFormat format) { return format.quantized() ? format.bytes() : format.dim; }

bool is_stored(const at::Tensor& rows, RowFormat format) {
  return rows.defined() && rows.dim() >= 1 && rows.scalar_type() == storage_type(format) &&
         rows.size(-1) == storage_width(format);
}

void check_rows(std::string_view op, const CachedHeads& cache, at::Device device, int64_t room) {
  expect(is_dense(cache.positions, at::kInt, 1) && cache.positions.device() == device, op,
         "int32 positions on the inputs' device", cache.positions);
  const auto check_plane = [&](const at::Tensor& plane, RowFormat format) {
    expect(is_stored(plane, format) && plane.dim() == 2 && plane.is_contiguous() &&
               plane.size(0) == cache.positions.size(0) && plane.device() == device,
           op, "keys and values of the cache's format, with a row for each position", plane);
  };
  check_plane(cache.keys, cache.format);
  check_plane(cache.values, format_of_values(cache));
  check_heads(op, cache.heads, cache.positions.size(0), room);
}

}  // namespace

RowType row_type(at::ScalarType type) {
  if (type == at::kFloat) return RowType::float32;
  if (type == at::kBFloat16) return RowType::bfloat16;
  if (type == at::kHalf) return RowType::float16;
  kvpress::detail::fail("expected float32, bfloat16 or float16, but got {}", c10::toString(type));
}

at::Tensor empty_rows(int64_t rows, RowFormat format, at::Device device) {
  return at::empty({rows, storage_width(format)}, at::TensorOptions(device).dtype(storage_type(format)));
}

at::Tensor encode_rows(const at::Tensor& vectors, RowFormat format) {
  expect(vectors.defined() && vectors.dim() >= 1 && vectors.size(-1) == format.dim, "encode_rows", "[..., dim]",
         vectors);
  return format.quantized() ? reference::encode_calibrated(vectors, format) : vectors.to(storage_type(format));
}

at::Tensor decode_rows(const at::Tensor& rows, RowFormat format) {
  expect(is_stored(rows, format), "decode_rows", "rows of the given format", rows);
  if (!format.quantized()) return rows.to(at::kFloat);
  return use_kernel("decode_rows", rows.is_cpu()) ? cpu::decode_rows(rows, format)
                                                  : reference::decode_calibrated(rows, format);
}

void check_sealed(std::string_view op, const CachedHeads& part, at::Device device) {
  const int64_t dim = part.format.dim;
  if (format_of_values(part).dim != dim) {
    kvpress::detail::fail("{}: a part's values have dim {}, but its keys have {}", op, format_of_values(part).dim, dim);
  }
  check_rows(op, part, device, 0);
  if (!part.calibration.defined()) return;
  const std::array<int64_t, 3> shape{std::ssize(part.heads), calibration_rows, dim};
  expect(is_dense(part.calibration, at::kBFloat16, 3) && part.calibration.sizes().equals(shape) &&
             part.calibration.device() == device,
         op, "a bfloat16 calibration of [the part's heads, 3, dim], on the inputs' device", part.calibration);
}

void check_cache(std::string_view op, const CachedHeads& cache, at::Device device, int64_t room) {
  if (cache.calibration.defined() || format_of_values(cache) != cache.format) {
    kvpress::detail::fail("{}: only a sealed part in attention() can have {}", op,
                          cache.calibration.defined() ? "a calibration" : "values in another format than its keys");
  }
  if (cache.format.quantized()) kvpress::detail::fail("{}: only a sealed part in attention() can be quantized", op);
  check_rows(op, cache, device, room);
}

void append(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position) {
  expect(is_heads(keys) && keys.size(1) == std::ssize(cache.heads) && keys.size(2) == cache.format.dim, "append",
         "keys of [tokens, the cache's heads, its dim]", keys);
  expect(is_heads(values) && values.sizes() == keys.sizes() && values.dtype() == keys.dtype() &&
             values.device() == keys.device(),
         "append", "values like the keys", values);
  check_cache("append", cache, keys.device(), keys.size(0));
  if (first_position < 0 || first_position > std::numeric_limits<int32_t>::max() - keys.size(0)) {
    kvpress::detail::fail("append: positions from {} do not fit in int32", first_position);
  }
  const bool fit = !keys.is_cpu() || is_cpu_float(keys);
  ops_for("append", keys, fit).append(cache, keys, values, first_position);
}

}  // namespace kvpress::ops
