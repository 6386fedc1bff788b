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

/// One core gets more from memory by reading several places at once than by reading one.
constexpr int streams = 4;

/// How many vectors a reader gives at once: one, unless it is of those in strided-inl.hpp.
template <class Reader>
constexpr int stride_of() {
  if constexpr (requires { Reader::stride; }) {
    return Reader::stride;
  } else {
    return 1;
  }
}

/// Calls use(index, vector) for each of those.
template <class Reader>
HWY_INLINE void read_each(Reader read, const std::byte* row, int64_t channel, int64_t count, const auto& use) {
  if constexpr (stride_of<Reader>() == 1) {
    use(0, read(row, channel, count));
  } else {
    read.each(row, channel, use);
  }
}

/// Calls pass(first, size) over [0, count), with sizes as compile-time constants that leave room for the reader.
template <class Reader>
HWY_INLINE void in_passes(int64_t count, const auto& pass) {
  constexpr int most_with_16_registers = stride_of<Reader>() == 4 ? 2 : 3;
  constexpr int most = has_32_registers ? 4 : most_with_16_registers;
  for (int64_t first = 0; first < count; first += most) {
    unrolled<most>([&](auto index) KVPRESS_INLINE {
      constexpr int size = decltype(index)::value + 1;
      if (size == std::min<int64_t>(most, count - first)) pass(first, std::integral_constant<int, size>());
    });
  }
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

/// Blocks of 1 to `lanes` rows, which are read side by side.
struct Streams {
  Rows blocks[streams];
  /// How far on each stream's later rows lie. The hardware's own prefetcher stops at every page's end.
  int64_t prefetch_bytes;
};

template <int Inputs, class Reader>
HWY_NOINLINE void dot_pass(Reader read, const Streams& rows, const float* inputs, float* output,
                           int64_t output_stride) {
  const int64_t dim = rows.blocks[0].format.dim;
  const int64_t row_bytes = rows.blocks[0].format.bytes();
  const int64_t ahead = rows.prefetch_bytes;
  Vector partial[Inputs][streams][lanes];
  for (int64_t r = 0; r < lanes; ++r) {
    const std::byte* row[streams];
    Vector sums[streams][Inputs];
    for (int s = 0; s < streams; ++s) {
      row[s] = rows.blocks[s].data + std::min(r, rows.blocks[s].count - 1) * row_bytes;
      for (Vector& sum : sums[s]) sum = hn::Zero(df);
    }
    for_vectors<stride_of<Reader>()>(dim, [&](int64_t channel, int64_t count) KVPRESS_INLINE {
      HWY_UNROLL(4)
      for (int s = 0; s < streams; ++s) {
        hwy::Prefetch(row[s] + ahead + static_cast<uint64_t>(channel) * Reader::vector_bytes / lanes);
        read_each(read, row[s], channel, count, [&](int j, Vector stored) KVPRESS_INLINE {
          HWY_UNROLL(4)
          for (int i = 0; i < Inputs; ++i)
            sums[s][i] = hn::MulAdd(stored, load(df, inputs + i * dim + channel + j * lanes, count), sums[s][i]);
        });
      }
    });
    for (int s = 0; s < streams; ++s) {
      for (int i = 0; i < Inputs; ++i) partial[i][s][r] = sums[s][i];
    }
  }
  for (int i = 0; i < Inputs; ++i) {
    for (int s = 0; s < streams; ++s)
      hn::StoreU(sum_each<lanes>(partial[i][s]), df, output + i * output_stride + s * lanes);
  }
}

/// The dot products of contiguous `inputs` with the rows: [streams, lanes] of output for each input. Each is summed in
/// the same order however many inputs there are, so a batch changes no bit.
HWY_INLINE void dot_rows(auto read, const Streams& rows, const float* inputs, int64_t input_count, float* output,
                         int64_t output_stride) {
  in_passes<decltype(read)>(input_count, [&](int64_t first, auto size) HWY_ATTR {
    dot_pass<size()>(read, rows, inputs + first * rows.blocks[0].format.dim, output + first * output_stride,
                     output_stride);
  });
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
