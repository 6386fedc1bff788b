#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/rows.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/calibrated-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

void run_widen_rows(const Rows& rows, float* output) { widen(rows, output); }

template <class Half>
void narrow_to(const float* input, int64_t dim, std::byte* row) {
  constexpr hn::Rebind<uint16_t, FloatTag> d16;
  for_vectors(dim, [&](int64_t i, int64_t count) KVPRESS_INLINE {
    const auto narrow = hn::DemoteTo(hn::Rebind<Half, FloatTag>(), load(df, input + i, count));
    store(hn::BitCast(d16, narrow), d16, reinterpret_cast<uint16_t*>(row) + i, count);
  });
}

/// The lowest and the highest value. Both are NaN if any value is not finite, so that the fault is not hidden.
std::pair<float, float> bounds(const float* values, int64_t count) {
  const Vector first = hn::Set(df, values[0]);
  Vector low = first;
  Vector high = first;
  Vector poison = hn::Zero(df);
  for_vectors(count, [&](int64_t i, int64_t size) KVPRESS_INLINE {
    const Vector x = hn::LoadNOr(first, df, values + i, size);
    low = hn::Min(low, x);
    high = hn::Max(high, x);
    poison = hn::MulAdd(x, hn::Zero(df), poison);
  });
  const float zero_or_nan = hn::ReduceSum(df, poison);
  return {hn::ReduceMin(df, low) + zero_or_nan, hn::ReduceMax(df, high) + zero_or_nan};
}

/// round((x − minimum) / scale), within [lowest, highest], as bytes. Writes whole vectors, ending in zeros.
void to_codes(const float* values, int64_t count, float minimum, float scale, float lowest, float highest,
              int8_t* codes) {
  for_vectors(count, [&](int64_t i, int64_t size) KVPRESS_INLINE {
    const Vector steps =
        hn::Div(hn::Sub(load(df, values + i, size), hn::Set(df, minimum)), hn::Set(df, scale > 0 ? scale : 1));
    const Vector bounded =
        hn::IfThenElseZero(hn::FirstN(df, size), hn::Clamp(steps, hn::Set(df, lowest), hn::Set(df, highest)));
    constexpr hn::Rebind<int8_t, FloatTag> d8;
    hn::StoreU(hn::DemoteTo(d8, hn::NearestInt(bounded)), d8, codes + i);
  });
}

void quantize(const float* input, RowFormat format, std::byte* row) {
  std::memset(row, 0, format.bytes());
  auto* const codes = reinterpret_cast<int8_t*>(row + 4 * format.groups());
  for (int64_t group = 0; group < format.groups(); ++group, input += format.group()) {
    const int64_t count = std::min(format.group(), format.dim - group * format.group());
    const auto [low, high] = bounds(input, count);
    if (format.type == RowType::int8) {
      const float scale = std::max(std::abs(low), std::abs(high)) / 127;
      std::memcpy(row + 4 * group, &scale, 4);
      to_codes(input, count, 0, scale, -127, 127, codes + group * format.group());
      continue;
    }
    const hwy::bfloat16_t header[2] = {hwy::BF16FromF32((high - low) / 15), hwy::BF16FromF32(low)};
    std::memcpy(row + 4 * group, header, 4);
    int8_t nibbles[RowFormat::int4_group] = {};
    to_codes(input, count, hwy::F32FromBF16(header[1]), hwy::F32FromBF16(header[0]), 0, 15, nibbles);
    for (int64_t i = 0; i < 16; ++i) codes[16 * group + i] = static_cast<int8_t>(nibbles[i] | nibbles[16 + i] << 4);
  }
}

void run_narrow_row(const float* input, RowFormat format, std::byte* row) {
  if (format.quantized()) return quantize(input, format, row);
  if (format.type == RowType::bfloat16) return narrow_to<hwy::bfloat16_t>(input, format.dim, row);
  if (format.type == RowType::float16) return narrow_to<hwy::float16_t>(input, format.dim, row);
  std::memcpy(row, input, format.bytes());
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_widen_rows);
HWY_EXPORT(run_narrow_row);

void widen_rows(const Rows& rows, float* output) { HWY_DYNAMIC_DISPATCH(run_widen_rows)(rows, output); }

void narrow_row(const float* input, RowFormat format, std::byte* row) {
  HWY_DYNAMIC_DISPATCH(run_narrow_row)(input, format, row);
}

}  // namespace kvpress::ops::cpu
#endif
