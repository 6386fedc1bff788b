#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <hwy/targets.h>

#include <bit>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>

#include "support/models.hpp"

// What the tests of calibrated rows, and of attention over them, compare with.
namespace kvpress::test::calibrated {

constexpr std::array calibrated_types{RowType::int8, RowType::int4, RowType::int3, RowType::int2};
constexpr std::array<int64_t, 10> awkward_dims{1, 7, 12, 16, 24, 64, 80, 96, 128, 256};

/// Stored caches depend on these numbers, so they are spelt out again here.
inline double documented_level(int64_t bits, int code) {
  if (bits == 8) return (code - 127.5) / 32;
  static const std::map<int64_t, std::vector<int>> upper_halves{
      {2, {21, 70}}, {3, {11, 35, 62, 99}}, {4, {6, 18, 30, 43, 58, 74, 95, 126}}};
  const int half = 1 << (bits - 1);
  return (code >= half ? upper_halves.at(bits)[code - half] : -upper_halves.at(bits)[half - 1 - code]) / 46.0;
}

/// Float64 [rows, dim]. The calibrated layout is read bit by bit, as RowFormat describes it.
inline at::Tensor decoded_by_hand(const at::Tensor& rows, RowFormat format) {
  if (!format.quantized()) return ops::decode_rows(rows, format).to(at::kDouble);
  at::Tensor decoded = at::empty({rows.size(0), format.dim}, at::kDouble);
  auto* next = decoded.data_ptr<double>();
  for (int64_t r = 0; r < rows.size(0); ++r) {
    const uint8_t* const row = rows.const_data_ptr<uint8_t>() + r * rows.size(1);
    const uint8_t* const end = row + rows.size(1);
    const auto scale = std::bit_cast<float>(uint32_t{end[-1]} << 24 | uint32_t{end[-2]} << 16);
    for (int64_t channel = 0, bit = 0; channel < format.dim; ++channel) {
      int code = 0;
      for (int place = 0; place < format.bits(); ++place, ++bit) code |= (row[bit / 8] >> (bit % 8) & 1) << place;
      *next++ = documented_level(format.bits(), code) * scale;
    }
  }
  return decoded;
}

inline at::Tensor seeded_normal(at::IntArrayRef shape, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kFloat);
}

/// Calls check() for the twins, and for the kernels of each instruction set.
void for_each_implementation(const auto& check) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    const ops::KernelScope kernels(ops::Kernels::tuned);
    CAPTURE(ops::cpu_target());
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
  const ops::KernelScope twins(ops::Kernels::reference);
  check();
}

}  // namespace kvpress::test::calibrated
