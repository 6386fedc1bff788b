#include <cstring>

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

void run_narrow_row(const float* input, RowFormat format, std::byte* row) {
  if (format.type == RowType::bfloat16) return narrow_to<hwy::bfloat16_t>(input, format.dim, row);
  if (format.type == RowType::float16) return narrow_to<hwy::float16_t>(input, format.dim, row);
  std::memcpy(row, input, format.bytes());
}

void run_count_below(std::span<const float> values, std::span<const float> borders, int64_t* counts) {
  for_vectors(std::ssize(values), [&](int64_t i, int64_t size) KVPRESS_INLINE {
    const Vector some = load(df, values.data() + i, size);
    Integers count = hn::Set(di, static_cast<int32_t>(borders.size()));
    // A true lane is −1.
    for (const float border : borders)
      count = hn::Add(count, hn::BitCast(di, hn::VecFromMask(df, hn::Le(some, hn::Set(df, border)))));
    HWY_ALIGN int32_t narrow[lanes];
    hn::Store(count, di, narrow);
    std::copy_n(narrow, size, counts + i);
  });
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_widen_rows);
HWY_EXPORT(run_narrow_row);
HWY_EXPORT(run_count_below);

void widen_rows(const Rows& rows, float* output) { HWY_DYNAMIC_DISPATCH(run_widen_rows)(rows, output); }

void narrow_row(const float* input, RowFormat format, std::byte* row) {
  HWY_DYNAMIC_DISPATCH(run_narrow_row)(input, format, row);
}

void count_below(std::span<const float> values, std::span<const float> borders, int64_t* counts) {
  HWY_DYNAMIC_DISPATCH(run_count_below)(values, borders, counts);
}

}  // namespace kvpress::ops::cpu
#endif
