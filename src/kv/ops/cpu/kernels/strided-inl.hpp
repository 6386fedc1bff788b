// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_STRIDED_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_STRIDED_INL
#undef KVPRESS_STRIDED_INL
#else
#define KVPRESS_STRIDED_INL
#endif

#include "ops/cpu/kernels/calibrated-inl.hpp"
#include "ops/cpu/kernels/stream-inl.hpp"

// Readers that spare the shuffles which would put a row's channels in order. Each lane takes `stride` neighbouring
// channels from one load, and vector j has the jth of them. Attention puts its queries and results in that order
// instead, and multiplies them by the `unit` of the reader's numbers.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

struct StridedBfloatReader {
  static constexpr int stride = 2;
  static constexpr int64_t vector_bytes = 2 * lanes;
  static constexpr float unit = 1;

  HWY_INLINE void each(const std::byte* row, int64_t channel, const auto& use) const {
    const Words pairs = hn::LoadU(du, reinterpret_cast<const uint32_t*>(row + 2 * channel));
    use(0, hn::BitCast(df, hn::ShiftLeft<16>(pairs)));
    use(1, hn::BitCast(df, hn::And(pairs, hn::Set(du, 0xFFFF0000))));
  }
};

/// Like LevelReader<4>.
struct StridedNibbleReader {
  static constexpr bool looks_up_floats = HWY_ARCH_X86 && lanes == 16;
  static constexpr int stride = 4;
  static constexpr int64_t vector_bytes = lanes / 2;
  static constexpr float unit = looks_up_floats ? 1 : 0x1p-24F;

  HWY_INLINE void each(const std::byte* row, uint64_t channel, const auto& use) const {
    const auto* const from = reinterpret_cast<const uint16_t*>(row + channel / 2);
    const Words codes = hn::PromoteTo(du, hn::LoadU(hn::Rebind<uint16_t, FloatTag>(), from));
    if constexpr (looks_up_floats) {
      // The instruction reads only the lowest four bits of an index.
      alignas(64) static constexpr auto table = levels_above<4, float>(0);
      unrolled<stride>([&](auto j) KVPRESS_INLINE {
        const hn::IndicesFromD<FloatTag> indices{hn::ShiftRight<4 * decltype(j)::value>(codes).raw};
        use(j, hn::TableLookupLanes(hn::Load(df, table.data()), indices));
      });
    } else {
      alignas(16) static constexpr auto table = levels_above<4, int8_t>(0);
      // A byte for each code, in the order 0, 2, 1, 3
      const Words spread = hn::And(hn::Or(codes, hn::ShiftLeft<12>(codes)), hn::Set(du, 0x0F0F0F0F));
      const Integers levels = hn::BitCast(di, hn::TableLookupBytes(hn::LoadDup128(di8, table.data()), spread));
      use(0, hn::ConvertTo(df, hn::ShiftLeft<24>(levels)));
      use(2, hn::ConvertTo(df, at_top<1>(levels)));
      use(1, hn::ConvertTo(df, at_top<2>(levels)));
      use(3, hn::ConvertTo(df, hn::And(levels, hn::Set(di, -0x1000000))));
    }
  }

 private:
  /// One byte of each word, as the highest of an otherwise empty word. Unlike shifts, shuffles leave the ports of the
  /// multiplications free.
  template <uint32_t Byte>
  static HWY_INLINE Integers at_top(Integers words) {
    constexpr auto from = [](uint32_t word) { return (4 * word + Byte) << 24 | 0x808080; };
    return hn::BitCast(di,
                       hn::TableLookupBytesOr0(words, hn::Dup128VecFromValues(du, from(0), from(1), from(2), from(3))));
  }
};

/// Like with_unscaled_reader(), but with a strided reader where there is one for the rows.
HWY_INLINE void with_quickest_reader(RowFormat format, const auto& work) {
  const auto fits = [&](auto read) { return format.dim % (read.stride * lanes) == 0; };
  if (format.type == RowType::bfloat16 && fits(StridedBfloatReader())) return work(StridedBfloatReader());
  if (format.type == RowType::int4 && fits(StridedNibbleReader())) return work(StridedNibbleReader());
  with_unscaled_reader(format, work);
}

/// Makes `count` channels fit what the reader gives.
template <class Reader>
HWY_INLINE void to_reader_order(float* channels, int64_t count) {
  constexpr int stride = stride_of<Reader>();
  if constexpr (stride > 1) {
    for (float* own = channels; own < channels + count; own += stride * lanes) {
      Vector parts[stride];
      if constexpr (stride == 2) hn::LoadInterleaved2(df, own, parts[0], parts[1]);
      if constexpr (stride == 4) hn::LoadInterleaved4(df, own, parts[0], parts[1], parts[2], parts[3]);
      for (int j = 0; j < stride; ++j) hn::StoreU(hn::Mul(parts[j], hn::Set(df, Reader::unit)), df, own + j * lanes);
    }
  }
}

/// Stores sums of the vectors that the reader gives at once, as plain channels.
template <class Reader>
HWY_INLINE void store_in_order(const Vector* sums, float* channels) {
  constexpr int stride = stride_of<Reader>();
  if constexpr (stride == 1) {
    hn::StoreU(sums[0], df, channels);
  } else {
    const auto part = [&](int j) KVPRESS_INLINE { return hn::Mul(sums[j], hn::Set(df, Reader::unit)); };
    if constexpr (stride == 2) hn::StoreInterleaved2(part(0), part(1), df, channels);
    if constexpr (stride == 4) hn::StoreInterleaved4(part(0), part(1), part(2), part(3), df, channels);
  }
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
