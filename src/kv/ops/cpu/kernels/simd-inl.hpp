// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_SIMD_INL
#undef KVPRESS_SIMD_INL
#else
#define KVPRESS_SIMD_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstring>
#include <limits>

#include "ops/cpu/kernels/kernels.hpp"
#include "ops/cpu/kernels/parallel.hpp"

// For a lambda in a hot loop, whose captured vectors must stay in registers.
#define KVPRESS_INLINE HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, 16>;
using Vector = hn::Vec<FloatTag>;
constexpr FloatTag df;
constexpr hn::RebindToSigned<FloatTag> di;
constexpr hn::RebindToUnsigned<FloatTag> du;
constexpr hn::Repartition<uint8_t, FloatTag> du8;
constexpr hn::Repartition<int8_t, FloatTag> di8;
constexpr hn::Repartition<int16_t, FloatTag> di16;
constexpr hn::Repartition<hwy::bfloat16_t, FloatTag> dbf;
using Words = hn::Vec<decltype(du)>;
using Integers = hn::Vec<decltype(di)>;
constexpr int64_t lanes = hn::MaxLanes(df);
constexpr bool has_32_registers = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);
constexpr bool has_pair_dot_product = HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86;
/// Older x86 processors multiply bytes quickly too, but only into sums of 16 bits.
constexpr bool has_byte_dot_product = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3_DL;
constexpr float minus_infinity = -std::numeric_limits<float>::infinity();
constexpr float log2_e = 1.44269504089F;

/// The first `count` lanes, and zeros.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load(Tag tag, const hn::TFromD<Tag>* from, int64_t count) {
  return count >= lanes ? hn::LoadU(tag, from) : hn::LoadN(tag, from, count);
}

template <class Tag>
HWY_INLINE void store(hn::Vec<Tag> vector, Tag tag, hn::TFromD<Tag>* to, int64_t count) {
  count >= lanes ? hn::StoreU(vector, tag, to) : hn::StoreN(vector, tag, to, count);
}

/// Calls step(index, count) over [0, size). `count` is a constant in all calls but the last. A step of several vectors
/// must divide `size`.
template <int Vectors = 1>
HWY_INLINE void for_vectors(int64_t size, const auto& step) {
  int64_t i = 0;
  for (; i + Vectors * lanes <= size; i += Vectors * lanes) step(i, Vectors * lanes);
  if (Vectors == 1 && i < size) step(i, size - i);
}

/// Calls step(index) for [0, Count), with each index as a compile-time constant.
template <int Count>
HWY_INLINE void unrolled(const auto& step) {
  if constexpr (Count > 0) {
    unrolled<Count - 1>(step);
    step(std::integral_constant<int, Count - 1>());
  }
}

/// Keeps GCC from reordering a chain of integer sums into a tree, for which the registers do not suffice.
template <class Sum>
HWY_INLINE Sum in_order(Sum sum) {
#if HWY_ARCH_X86
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

/// Two bfloat16 numbers in each word.
HWY_INLINE Vector to_pairs(Vector low, Vector high) { return hn::BitCast(df, hn::OrderedDemote2To(dbf, low, high)); }

/// Only if has_pair_dot_product.
HWY_INLINE Vector add_pair_products(Vector left, Vector right, Vector sum) {
  Vector unused = hn::Zero(df);  // The native instruction leaves the second sum alone.
  return hn::ReorderWidenMulAccumulate(df, hn::BitCast(dbf, left), hn::BitCast(dbf, right), sum, unused);
}

/// 2^x to a relative 2e-7, for x up to 127. Gives 0 far below zero, and NaN for NaN.
HWY_INLINE Vector power_of_two(Vector x) {
  // Adding 1.5 × 2^23 rounds to a whole number and leaves it in the low bits; the 127 is the exponent's bias.
  const Vector magic = hn::Set(df, 12582912.0F + 127);
  const Vector shifted = hn::Add(x, magic);
  const Vector fraction = hn::Sub(x, hn::Sub(shifted, magic));
  Vector series = hn::Set(df, 1.5403530e-4F);
  for (const float term : {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 2.4022651e-1F, 6.9314718e-1F, 1.0F}) {
    series = hn::MulAdd(series, fraction, hn::Set(df, term));
  }
  const Vector whole = hn::BitCast(df, hn::ShiftLeft<23>(hn::BitCast(di, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(df, -126)), hn::Mul(series, whole));
}

HWY_INLINE float highest(const float* values, int64_t padded_count) {
  Vector best = hn::Set(df, minus_infinity);
  for (int64_t i = 0; i < padded_count; i += lanes) best = hn::Max(best, hn::LoadU(df, values + i));
  return hn::ReduceMax(df, best);
}

/// Adds a bias in natural-log units to scores for powers of two. `scores` is padded to whole vectors.
HWY_INLINE void add_bias(float* scores, const float* bias, int64_t count) {
  const Vector limit = hn::Set(df, 1e38F);  // Beyond it, the change of base could overflow.
  for_vectors(count, [&](int64_t i, int64_t size) KVPRESS_INLINE {
    const Vector bounded = hn::Clamp(load(df, bias + i, size), hn::Neg(limit), limit);
    hn::StoreU(hn::MulAdd(bounded, hn::Set(df, log2_e), hn::LoadU(df, scores + i)), df, scores + i);
  });
}

/// Replaces each x with 2^(x − shift), and returns their sum.
HWY_INLINE float exponentiate(float* values, int64_t padded_count, float shift) {
  Vector sum = hn::Zero(df);
  for (int64_t i = 0; i < padded_count; i += lanes) {
    const Vector weight = power_of_two(hn::Sub(hn::LoadU(df, values + i), hn::Set(df, shift)));
    hn::StoreU(weight, df, values + i);
    sum = hn::Add(sum, weight);
  }
  return hn::ReduceSum(df, sum);
}

// A reader gives `count` channels of a stored row as float32, from a `channel` that is a multiple of `lanes`. The
// other lanes are finite.
template <class Stored>
struct FloatReader {
  static constexpr int64_t vector_bytes = lanes * sizeof(Stored);

  HWY_INLINE Vector operator()(const std::byte* row, int64_t channel, int64_t count) const {
    if constexpr (std::is_same_v<Stored, float>) {
      return load(df, reinterpret_cast<const float*>(row) + channel, count);
    } else {
      const auto bits = load(hn::Rebind<uint16_t, FloatTag>(), reinterpret_cast<const uint16_t*>(row) + channel, count);
      return hn::PromoteTo(df, hn::BitCast(hn::Rebind<Stored, FloatTag>(), bits));
    }
  }
};

HWY_INLINE void with_float_reader(RowFormat format, const auto& work) {
  if (format.type == RowType::bfloat16) return work(FloatReader<hwy::bfloat16_t>());
  if (format.type == RowType::float16) return work(FloatReader<hwy::float16_t>());
  work(FloatReader<float>());
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
