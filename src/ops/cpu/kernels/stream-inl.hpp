// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_STREAM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_STREAM_INL
#undef KVPRESS_STREAM_INL
#else
#define KVPRESS_STREAM_INL
#endif

#include "ops/cpu/kernels/simd-inl.hpp"

// Products with few inputs, which are bound by memory: stored rows are read once, in place and in order.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

constexpr int64_t inputs_per_pass = has_32_registers ? 4 : 3;
/// The hardware's prefetcher stops at each page's end, and loses track of rows that are read side by side.
constexpr int64_t prefetch_distance = 8192;

/// Calls pass(first, size) over [0, count), with sizes as compile-time constants.
HWY_INLINE void in_passes(int64_t count, const auto& pass) {
  for (int64_t first = 0; first < count; first += inputs_per_pass) {
    const int64_t size = std::min(inputs_per_pass, count - first);
    if (size == 1) pass(first, std::integral_constant<int, 1>());
    if (size == 2) pass(first, std::integral_constant<int, 2>());
    if (size == 3) pass(first, std::integral_constant<int, 3>());
    if constexpr (inputs_per_pass == 4) {
      if (size == 4) pass(first, std::integral_constant<int, 4>());
    }
  }
}

template <int64_t Bytes>
HWY_INLINE void prefetch(const std::byte* address) {
  for (int64_t line = 0; line < Bytes; line += 64) hwy::Prefetch(address + prefetch_distance + line);
}

/// Lane i of the result is the sum of vectors[i]'s lanes, if Count is `lanes`.
template <int64_t Count>
HWY_INLINE Vector sum_each(const Vector* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Vector low = sum_each<Count / 2>(vectors);
    const Vector high = sum_each<Count / 2>(vectors + Count / 2);
    return hn::Add(hn::ConcatEven(df, high, low), hn::ConcatOdd(df, high, low));
  }
}

template <int Inputs, class Reader>
HWY_NOINLINE void dot_pass(Reader read, const Rows& rows, const float* inputs, float* output, int64_t output_stride) {
  constexpr int together = 4;
  const int64_t dim = rows.format.dim;
  const int64_t row_bytes = rows.format.bytes();
  Vector partial[Inputs][lanes];
  for (int64_t first = 0; first < lanes; first += together) {
    const std::byte* row[together];
    Vector sums[together][Inputs];
    for (int r = 0; r < together; ++r) {
      row[r] = rows.data + std::min(first + r, rows.count - 1) * row_bytes;
      for (Vector& sum : sums[r]) sum = hn::Zero(df);
    }
    const std::byte* stream = row[0];
    for_vectors(dim, [&](int64_t channel, int64_t count) KVPRESS_INLINE {
      prefetch<together * Reader::vector_bytes>(stream);
      stream += together * Reader::vector_bytes;
      Vector input[Inputs];
      for (int i = 0; i < Inputs; ++i) input[i] = load(df, inputs + i * dim + channel, count);
      for (int r = 0; r < together; ++r) {
        const Vector stored = read(row[r], channel, count);
        for (int i = 0; i < Inputs; ++i) sums[r][i] = hn::MulAdd(stored, input[i], sums[r][i]);
      }
    });
    for (int r = 0; r < together; ++r) {
      for (int i = 0; i < Inputs; ++i) partial[i][first + r] = sums[r][i];
    }
  }
  for (int i = 0; i < Inputs; ++i) hn::StoreU(sum_each<lanes>(partial[i]), df, output + i * output_stride);
}

/// The dot products of contiguous `inputs` with 1 to `lanes` rows: a whole vector of output for each input. Each is
/// summed in the same order however many inputs there are, so a batch changes no bit.
HWY_INLINE void dot_rows(auto read, const Rows& rows, const float* inputs, int64_t input_count, float* output,
                         int64_t output_stride) {
  in_passes(input_count, [&](int64_t first, auto size) HWY_ATTR {
    dot_pass<size()>(read, rows, inputs + first * rows.format.dim, output + first * output_stride, output_stride);
  });
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
