#include "ops/calibration.hpp"

#include <ATen/ATen.h>

#include <bit>
#include <kvpress/core/linalg.hpp>
#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

#include "ops/checks.hpp"
#include "ops/cpu/kernels/kernels.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops {
namespace {

/// Eight codes fill a whole number of bytes at any width, and fit one word.
constexpr int64_t codes_per_word = 8;
/// A channel that hardly varies, or that no query reads, gets a balance as if it had this share of the typical size.
constexpr double least_relative_size = 1e-3;

at::Tensor calibration_row(const at::Tensor& calibration, CalibrationRow row) {
  return calibration.narrow(-2, row, 1).to(at::kFloat);
}

/// [dim]: a fixed pattern without structure, so that channels that move together do not add up in one.
at::Tensor scattered_signs(int64_t dim, at::Device device) {
  at::Tensor signs = at::empty({dim}, at::kFloat);
  for (int64_t channel = 0; channel < dim; ++channel) {
    const bool flips = std::popcount(static_cast<uint64_t>(channel + 1) * 0x9E3779B97F4A7C15) % 2 == 1;
    signs.data_ptr<float>()[channel] = flips ? -1 : 1;
  }
  return upload(signs, device);
}

/// `sizes` ([..., dim]) over their median, and never 0.
at::Tensor relative_sizes(const at::Tensor& sizes) {
  const at::Tensor typical = std::get<0>(sizes.sort(-1)).narrow(-1, sizes.size(-1) / 2, 1);
  return (sizes / at::where(typical > 0, typical, 1)).clamp_min(least_relative_size);
}

at::Tensor bit_shifts(int64_t count, int64_t bits, const at::Tensor& like) {
  return at::arange(0, count * bits, bits, like.options().dtype(at::kLong));
}

/// A view as another type needs these very strides, which contiguous() does not give to a dimension of size 1.
at::Tensor reinterpreted(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.clone(at::MemoryFormat::Contiguous).view(type);
}

/// On a GPU the twin is the only way, whichever kernels are asked for.
at::Tensor stored_vectors(const at::Tensor& plane, RowFormat format) {
  if (!format.quantized()) return plane.to(at::kFloat);
  return plane.is_cpu() ? ops::decode_rows(plane, format) : reference::decode_calibrated(plane, format);
}

/// [rows, 3, dim]: the calibration of each row's head.
at::Tensor calibration_by_row(const CachedHeads& part) {
  const at::Tensor head_of_row = at::zeros({part.keys.size(0)}, at::kInt);
  for (int32_t h = 0; h < std::ssize(part.heads); ++h)
    std::fill_n(head_of_row.data_ptr<int32_t>() + part.heads[h].offset, part.heads[h].length, h);
  return part.calibration.index_select(0, upload(head_of_row, part.calibration.device()));
}

/// From [heads, 1, dim] each. `spread` is the keys' root mean square about `key_mean` as bfloat16.
at::Tensor calibration_of(const at::Tensor& key_mean, const at::Tensor& spread, const at::Tensor& value_mean,
                          const at::Tensor& query_sizes) {
  // A logit's error grows with |query / balance| × |key × balance|, and this balance makes that product least.
  const at::Tensor balance = (relative_sizes(query_sizes.unsqueeze(1)) / relative_sizes(spread)).sqrt();
  const at::Tensor signs = scattered_signs(spread.size(2), spread.device());
  return at::cat({key_mean, balance * signs, value_mean}, 1).to(at::kBFloat16);
}

at::Tensor as_tensor(std::span<const int64_t> lengths) {
  return at::tensor(at::IntArrayRef(lengths.data(), lengths.size()));
}

}  // namespace

at::Tensor calibrate(const at::Tensor& keys, const at::Tensor& values, const at::Tensor& query_sizes,
                     const at::Tensor& weights) {
  const auto mean = [&](const at::Tensor& rows) {
    if (!weights.defined()) return rows.to(at::kFloat).mean(1, true);
    return at::bmm((weights / weights.sum(1, true).clamp_min(1e-30)).unsqueeze(1), rows.to(at::kFloat));
  };
  const at::Tensor centre = mean(keys).to(at::kBFloat16).to(at::kFloat);
  return calibration_of(centre, mean((keys - centre).square()).sqrt(), mean(values), query_sizes);
}

at::Tensor calibrate_packed(const at::Tensor& keys, const at::Tensor& values, std::span<const int64_t> lengths,
                            const at::Tensor& query_sizes) {
  if (const GpuOps* const gpu = gpu_ops_for(keys.device())) {
    const at::Tensor of_keys = gpu->channel_moments(keys, lengths);
    return calibration_of(of_keys.narrow(1, 0, 1), of_keys.narrow(1, 1, 1),
                          gpu->channel_moments(values, lengths).narrow(1, 0, 1), query_sizes);
  }
  const at::Tensor counts = as_tensor(lengths).unsqueeze(1);
  const at::Tensor places = at::arange(std::ranges::max(lengths));
  const at::Tensor is_there = places < counts;
  const at::Tensor rows = upload(((counts.cumsum(0) - counts + places) * is_there).flatten(), keys.device());
  const auto by_head = [&](const at::Tensor& packed) {
    return packed.index_select(0, rows).unflatten(0, is_there.sizes());
  };
  return calibrate(by_head(keys), by_head(values), query_sizes, upload(is_there.to(at::kFloat), keys.device()));
}

at::Tensor calibration_by_entry(const at::Tensor& calibration, std::span<const int64_t> lengths) {
  return calibration.index_select(0, upload(at::repeat_interleave(as_tensor(lengths)), calibration.device()));
}

void encode_heads(const HeadsToEncode& heads, const at::Tensor& rows, std::span<const Segment> places) {
  const bool fits = heads.format.quantized() && heads.calibration.is_contiguous() && cuda::serves(rows) &&
                    heads.format.dim <= cuda::backend()->max_head_dim;
  if (const GpuOps* const gpu = gpu_ops_for(rows.device(), fits)) return gpu->encode_heads(heads, rows, places);
  std::vector<at::Tensor> pieces;
  std::vector<int64_t> lengths;
  for (const Segment& head : heads.heads) {
    pieces.push_back(heads.vectors.narrow(0, head.offset, head.length));
    lengths.push_back(head.length);
  }
  const auto to_stored = heads.are_keys ? to_stored_keys : to_stored_values;
  const at::Tensor stored = to_stored(at::cat(pieces).unsqueeze(1), calibration_by_entry(heads.calibration, lengths));
  const at::Tensor packed = ops::encode_rows(stored.squeeze(1), heads.format);
  std::vector<RowCopy> copies;
  for (int64_t first = 0; const Segment& place : places) {
    copies.push_back({&packed, {first, place.length}, &rows, place.offset});
    first += place.length;
  }
  copy_rows(copies);
}

at::Tensor query_sizes(const at::Tensor& energy, int64_t pairs) {
  const at::Tensor mean = (energy.slice(1, 0, pairs) + energy.slice(1, pairs, 2 * pairs)) / 2;
  return at::cat({mean, mean, energy.slice(1, 2 * pairs)}, 1).sqrt();
}

at::Tensor hadamard(const at::Tensor& vectors) {
  const int64_t block = hadamard_block(vectors.size(-1));
  const at::Tensor matrix = at::empty({block, block}, at::kFloat);
  const float size = 1 / std::sqrt(static_cast<float>(block));
  auto* cell = matrix.data_ptr<float>();
  for (uint64_t row = 0; row < static_cast<uint64_t>(block); ++row) {
    for (uint64_t column = 0; column < static_cast<uint64_t>(block); ++column)
      *cell++ = std::popcount(row & column) % 2 == 0 ? size : -size;
  }
  return at::mm(vectors.to(at::kFloat).reshape({-1, block}), upload(matrix, vectors.device())).view(vectors.sizes());
}

at::Tensor to_stored_keys(const at::Tensor& keys, const at::Tensor& calibration) {
  return hadamard((keys - calibration_row(calibration, key_centre)) * calibration_row(calibration, key_balance));
}

at::Tensor to_plain_keys(const at::Tensor& stored, const at::Tensor& calibration) {
  return hadamard(stored) / calibration_row(calibration, key_balance) + calibration_row(calibration, key_centre);
}

at::Tensor to_stored_values(const at::Tensor& values, const at::Tensor& calibration) {
  return hadamard(values - calibration_row(calibration, value_centre));
}

at::Tensor to_plain_values(const at::Tensor& stored, const at::Tensor& calibration) {
  return hadamard(stored) + calibration_row(calibration, value_centre);
}

at::Tensor plain_keys(const CachedHeads& part) {
  const at::Tensor stored = stored_vectors(part.keys, part.format);
  return part.calibration.defined() ? to_plain_keys(stored.unsqueeze(1), calibration_by_row(part)).squeeze(1) : stored;
}

at::Tensor plain_values(const CachedHeads& part) {
  const at::Tensor stored = stored_vectors(part.values, format_of_values(part));
  return part.calibration.defined() ? to_plain_values(stored.unsqueeze(1), calibration_by_row(part)).squeeze(1)
                                    : stored;
}

at::Tensor levels_of(RowFormat format, at::Device device) {
  const int64_t bits = format.bits();
  const auto from = [](const auto& table) { return at::tensor(std::vector<float>(table.begin(), table.end())); };
  at::Tensor steps;
  switch (bits) {
    case 2:
      steps = from(two_bit_levels);
      break;
    case 3:
      steps = from(three_bit_levels);
      break;
    case 4:
      steps = from(four_bit_levels);
      break;
    default:
      steps = at::arange(256, at::kFloat) - middle_of_eight_bits;
  }
  return upload(steps * level_step(bits), device);
}

at::Tensor nearest_codes(const at::Tensor& values, const at::Tensor& levels) {
  const at::Tensor borders = (levels.slice(0, 1) + levels.slice(0, 0, -1)) / 2;
  const at::Tensor all = values.contiguous();
  if (!is_cpu_float(all) || !use_kernel("nearest_codes", true)) return at::bucketize(all, borders);
  const auto floats = [](const at::Tensor& tensor) {
    return std::span(tensor.const_data_ptr<float>(), tensor.numel());
  };
  at::Tensor codes = at::empty(all.sizes(), at::kLong);
  cpu::count_below(floats(all), floats(borders), codes.data_ptr<int64_t>());
  return codes;
}

at::Tensor pack_calibrated(const at::Tensor& codes, const at::Tensor& scales, RowFormat format) {
  const int64_t bits = format.bits();
  const int64_t words = (format.bytes() - 2) / bits;
  const at::Tensor padded = at::constant_pad_nd(codes, {0, words * codes_per_word - format.dim});
  const at::Tensor stream =
      padded.unflatten(-1, {words, codes_per_word}).bitwise_left_shift(bit_shifts(codes_per_word, bits, codes));
  const at::Tensor bytes = reinterpreted(stream.sum(-1, true), at::kByte).narrow(-1, 0, bits).flatten(-2);
  return at::cat({bytes, reinterpreted(scales.to(at::kBFloat16), at::kByte)}, -1);
}

at::Tensor encode_keys(const at::Tensor& stored, const at::Tensor& calibration, const at::Tensor& covariance,
                       RowFormat format) {
  constexpr double damping = 0.05;   // Other queries will come.
  constexpr double headroom = 1.05;  // For the corrections
  // Channels are rounded some at a time, which loses little and spares a GPU its launches.
  const int64_t together = std::max<int64_t>(1, format.dim / 16);
  const at::Tensor balance = calibration_row(calibration, key_balance);
  at::Tensor metric = hadamard(hadamard(covariance / (balance * balance.transpose(1, 2))).transpose(1, 2));
  metric = metric / metric.diagonal(0, 1, 2).mean(1).clamp_min(1e-30).view({-1, 1, 1});
  metric.diagonal(0, 1, 2).add_(damping);
  load_solvers(stored.device());
  const at::Tensor factor = std::get<0>(at::linalg_cholesky_ex(metric));
  const at::Tensor group = at::arange(format.dim, stored.options().dtype(at::kLong)).div(together, "floor");
  // [heads, dim, dim]: by how much each channel's error moves each channel of an earlier group.
  const at::Tensor feedback =
      at::linalg_solve_triangular(factor * (group == group.unsqueeze(1)), factor, /*upper=*/false, /*left=*/false);

  const at::Tensor levels = levels_of(format, stored.device());
  const at::Tensor size = headroom * stored.square().mean(2, true).sqrt().clamp_min(1e-15);
  const at::Tensor wanted = stored / size;
  const at::Tensor errors = at::zeros_like(wanted);
  std::vector<at::Tensor> codes;
  for (int64_t end = format.dim; end > 0; end = (end - 1) / together * together) {
    const auto own = [&](const at::Tensor& all) { return all.slice(2, (end - 1) / together * together, end); };
    const at::Tensor aim = at::baddbmm(own(wanted), errors, own(feedback), 1, -1);
    codes.insert(codes.begin(), nearest_codes(aim, levels));
    at::Tensor own_errors = own(errors);
    at::sub_out(own_errors, levels.take(codes.front()), own(wanted));
  }
  // As in encode_rows(), the scale keeps a logit's size.
  const at::Tensor weighted = at::bmm(wanted, metric);
  const at::Tensor overlap = (weighted * (wanted + errors)).sum(2, true);
  const at::Tensor scales = size * (weighted * wanted).sum(2, true) / at::where(overlap > 0, overlap, 1);
  return pack_calibrated(at::cat(codes, 2), scales, format);
}

namespace reference {

at::Tensor encode_calibrated(const at::Tensor& vectors, RowFormat format) {
  const at::Tensor wide = vectors.to(at::kFloat);
  const at::Tensor levels = levels_of(format, wide.device());
  // In units of the largest channel, squares neither overflow nor vanish.
  const at::Tensor peak = wide.abs().amax(-1, true);
  const at::Tensor row = wide / at::where(peak > 0, peak, 1);
  const at::Tensor energy = row.square().sum(-1, true);
  const at::Tensor gain = format.bits() == 8 ? levels[-1] : (format.dim / energy.clamp_min(1)).sqrt();
  // Even levels need no search.
  const at::Tensor codes =
      format.bits() == 8
          ? (row * gain).div_(level_step(8)).ceil_().add_(127).nan_to_num_(255).clamp_(0, 255).to(at::kLong)
          : nearest_codes(row * gain, levels);
  // The nearest levels are shorter than the row on average, which would damp every logit. This scale undoes that.
  const at::Tensor overlap = (row * levels.take(codes)).sum(-1, true);
  return pack_calibrated(codes, peak * (energy / at::where(overlap > 0, overlap, 1)), format);
}

at::Tensor decode_calibrated(const at::Tensor& rows, RowFormat format) {
  const int64_t bits = format.bits();
  const at::Tensor scales = reinterpreted(rows.slice(-1, -2), at::kBFloat16).to(at::kFloat);
  const at::Tensor bytes = rows.slice(-1, 0, -2).unflatten(-1, {(format.bytes() - 2) / bits, bits});
  const at::Tensor words = reinterpreted(at::constant_pad_nd(bytes, {0, codes_per_word - bits}), at::kLong);
  const at::Tensor codes =
      words.bitwise_right_shift(bit_shifts(codes_per_word, bits, rows)).bitwise_and_((1 << bits) - 1);
  const at::Tensor levels = levels_of(format, rows.device()).index_select(0, codes.flatten()).view(codes.sizes());
  return levels.flatten(-2).narrow(-1, 0, format.dim) * scales;
}

}  // namespace reference
}  // namespace kvpress::ops
