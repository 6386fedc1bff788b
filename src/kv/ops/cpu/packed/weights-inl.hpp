// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_WEIGHTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_WEIGHTS_INL
#undef KVPRESS_WEIGHTS_INL
#else
#define KVPRESS_WEIGHTS_INL
#endif

#include "ops/cpu/kernels/simd-inl.hpp"
#include "ops/cpu/packed/packed.hpp"

// Reading a panel, `lanes` rows at a time from `row` on.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

constexpr int64_t panel_vectors = panel_rows / lanes;

HWY_INLINE Words words_of(const std::byte* block, int64_t line, int64_t row) {
  return hn::LoadU(du, reinterpret_cast<const uint32_t*>(block + line * line_bytes) + row);
}

HWY_INLINE Vector halves_at(const std::byte* place, int64_t row) {
  return FloatReader<hwy::float16_t>()(place, row, lanes);
}

template <WeightType Type>
HWY_INLINE Vector float_weights(const std::byte* block, int64_t channel, int64_t row) {
  if constexpr (Type == WeightType::float32) {
    return hn::BitCast(df, words_of(block, channel, row));
  } else if constexpr (Type == WeightType::float16) {
    return halves_at(block + channel * 2 * panel_rows, row);
  } else {
    const Words pair = words_of(block, channel / 2, row);
    return hn::BitCast(df, channel % 2 == 0 ? hn::ShiftLeft<16>(pair) : hn::And(pair, hn::Set(du, 0xFFFF0000)));
  }
}

/// Four codes in each lane.
template <int64_t Bits, int Quad>
HWY_INLINE Words quad_of(const std::byte* block, int64_t row) {
  if constexpr (Bits == 8) {
    return words_of(block, Quad, row);
  } else {
    const Words low = hn::And(hn::ShiftRight<4 * (Quad % 2)>(words_of(block, Quad / 2, row)), hn::Set(du, 0x0F0F0F0F));
    if constexpr (Bits == 4) return low;
    constexpr int place = Quad * (Bits - 4);
    const Words high = words_of(block, 4 + place / 8, row);
    const Words moved = place % 8 < 4 ? hn::ShiftLeft<std::max(4 - place % 8, 0)>(high)
                                      : hn::ShiftRight<std::max(place % 8 - 4, 0)>(high);
    return hn::OrAnd(low, moved, hn::Set(du, 0x10101010U * ((1U << (Bits - 4)) - 1)));
  }
}

/// A weight is scale × code − offset.
struct GroupTerms {
  Vector scale;
  Vector offset;
};

template <WeightType Type>
HWY_INLINE GroupTerms terms_of(const std::byte* span, int64_t group, int64_t row) {
  constexpr WeightLayout layout = layout_of(Type);
  const auto term = [&](int64_t index) KVPRESS_INLINE {
    const Vector of_span = halves_at(span + layout.term_offset(index), row);
    if (!layout.has_factors()) return of_span;
    const auto* const factors = reinterpret_cast<const int8_t*>(span + layout.factor_offset(index, group)) + row;
    return hn::Mul(of_span, hn::ConvertTo(df, hn::PromoteTo(di, hn::LoadU(hn::Rebind<int8_t, FloatTag>(), factors))));
  };
  const Vector scale = term(0);
  return {scale, layout.has_minimums ? term(1) : hn::Mul(scale, hn::Set(df, layout.zero))};
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
