#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "ops/backend.hpp"
#include "ops/calibration.hpp"

namespace kvpress::ops::reference {
namespace {

at::Tensor pad_channels(const at::Tensor& tensor, int64_t size, double value) {
  return at::constant_pad_nd(tensor, {0, size - tensor.size(-1)}, value);
}

/// [..., dim] as [..., groups, group].
at::Tensor grouped(const at::Tensor& tensor, RowFormat format, double padding = 0) {
  return pad_channels(tensor, format.groups() * format.group(), padding)
      .unflatten(-1, {format.groups(), format.group()});
}

at::Tensor steps(const at::Tensor& distances, const at::Tensor& scales) {
  return (distances / at::where(scales > 0, scales, 1)).round().nan_to_num(0);
}

}  // namespace

at::Tensor encode_rows(const at::Tensor& vectors, RowFormat format) {
  if (format.calibrated) return encode_calibrated(vectors, format);
  const at::Tensor wide = vectors.to(at::kFloat);
  const at::Tensor groups = grouped(wide, format);
  if (format.type == RowType::int8) {
    const at::Tensor scales = groups.abs().amax(-1, true) / 127;
    const at::Tensor codes = steps(groups, scales).clamp(-127, 127).flatten(-2).to(at::kChar);
    const int64_t code_bytes = format.bytes() - 4 * format.groups();
    return at::cat({scales.flatten(-2).contiguous().view(at::kByte), codes.narrow(-1, 0, code_bytes).view(at::kByte)},
                   -1);
  }
  const at::Tensor low = grouped(wide, format, HUGE_VAL).amin(-1, true);
  const at::Tensor high = grouped(wide, format, -HUGE_VAL).amax(-1, true);
  const at::Tensor header = at::cat({(high - low) / 15, low}, -1).to(at::kBFloat16);
  const at::Tensor rounded = header.to(at::kFloat);
  const at::Tensor codes = steps(groups - rounded.narrow(-1, 1, 1), rounded.narrow(-1, 0, 1)).clamp(0, 15) *
                           grouped(at::ones_like(wide), format);
  const at::Tensor pairs = codes.narrow(-1, 0, 16) + 16 * codes.narrow(-1, 16, 16);
  return at::cat({header.flatten(-2).contiguous().view(at::kByte), pairs.flatten(-2).to(at::kByte)}, -1);
}

at::Tensor decode_rows(const at::Tensor& rows, RowFormat format) {
  if (format.calibrated) return decode_calibrated(rows, format);
  const at::Tensor header = rows.slice(-1, 0, 4 * format.groups()).clone(at::MemoryFormat::Contiguous);
  const at::Tensor codes = rows.slice(-1, 4 * format.groups());
  at::Tensor groups;
  if (format.type == RowType::int8) {
    groups = grouped(codes.view(at::kChar), format) * header.view(at::kFloat).unsqueeze(-1);
  } else {
    const at::Tensor terms = header.view(at::kBFloat16).to(at::kFloat).unflatten(-1, {format.groups(), 2});
    const at::Tensor pairs = codes.unflatten(-1, {format.groups(), 16});
    const at::Tensor nibbles = at::cat({pairs.bitwise_and(15), pairs.bitwise_right_shift(4)}, -1);
    groups = nibbles * terms.narrow(-1, 0, 1) + terms.narrow(-1, 1, 1);
  }
  return groups.flatten(-2).narrow(-1, 0, format.dim);
}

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
