// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_TILE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_TILE_INL
#undef KVPRESS_TILE_INL
#else
#define KVPRESS_TILE_INL
#endif

#include "ops/cpu/kernels/simd-inl.hpp"

// Products with many inputs, which are bound by arithmetic. One operand is packed into panels of `panel_width` columns,
// and a tile of the result stays in registers. Both operands are made of 32-bit words: a float, or, "paired", two
// bfloat16 numbers, which processors with a bfloat16 dot product multiply at twice the rate.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

constexpr int64_t tile_rows = 6;
constexpr int64_t tile_vectors = has_32_registers ? 4 : 2;
constexpr int64_t panel_width = tile_vectors * lanes;

HWY_INLINE bool can_pair(RowFormat format) {
  return has_pair_dot_product && format.type == RowType::bfloat16 && format.dim % 2 == 0;
}

/// Writes `count` floats, times `factor`, as words. `words` may be `values`.
HWY_INLINE void to_words(const float* values, int64_t count, float factor, bool paired, float* words) {
  const auto scaled = [&](int64_t i) KVPRESS_INLINE {
    return hn::Mul(load(df, values + i, std::max<int64_t>(count - i, 0)), hn::Set(df, factor));
  };
  for_vectors(paired ? count / 2 : count, [&](int64_t i, int64_t size) KVPRESS_INLINE {
    store(paired ? to_pairs(scaled(2 * i), scaled(2 * i + lanes)) : scaled(i), df, words + i, size);
  });
}

HWY_INLINE void transpose(Vector (&square)[lanes]) {
  HWY_UNROLL(4)
  for (int64_t round = 1; round < lanes; round *= 2) {
    Vector unzipped[lanes];
    for (int64_t i = 0; i < lanes / 2; ++i) {
      unzipped[i] = hn::ConcatEven(df, square[2 * i + 1], square[2 * i]);
      unzipped[i + lanes / 2] = hn::ConcatOdd(df, square[2 * i + 1], square[2 * i]);
    }
    for (int64_t i = 0; i < lanes; ++i) square[i] = unzipped[i];
  }
}

/// Packs 1 to `panel_width` rows as the columns of `panel`, [words per row, panel_width]. The last row fills the rest.
inline HWY_NOINLINE void pack_columns(const Rows& rows, bool paired, float* panel) {
  const RowFormat format = paired ? RowFormat{RowType::float32, rows.format.dim / 2} : rows.format;
  const int64_t row_bytes = format.bytes();
  with_float_reader(format, [&](auto read) HWY_ATTR {
    for (int64_t column = 0; column < panel_width; column += lanes) {
      for (int64_t word = 0; word < format.dim; word += lanes) {
        const int64_t count = std::min(lanes, format.dim - word);
        Vector square[lanes];
        for (int64_t r = 0; r < lanes; ++r) {
          square[r] = read(rows.data + std::min(column + r, rows.count - 1) * row_bytes, word, count);
        }
        transpose(square);
        for (int64_t w = 0; w < count; ++w) hn::Store(square[w], df, panel + (word + w) * panel_width + column);
      }
    }
  });
}

struct Tile {
  const float* left;  ///< [rows, words]
  int64_t left_stride;
  int64_t rows;  ///< Up to tile_rows. The output has room for tile_rows all the same.
  const float* panel;
  int64_t words;
  float* output;  ///< [tile_rows, panel_width]
  int64_t output_stride;
  const float* carry = nullptr;  ///< [tile_rows]: if given, the product is added to the output times these.
};

template <bool Paired>
HWY_NOINLINE void multiply_words(const Tile& tile) {
  const float* left[tile_rows];
  Vector sums[tile_rows][tile_vectors];
  HWY_UNROLL(6)
  for (int64_t r = 0; r < tile_rows; ++r) {
    left[r] = tile.left + std::min(r, tile.rows - 1) * tile.left_stride;
    for (int64_t v = 0; v < tile_vectors; ++v) {
      const float* const before = tile.output + r * tile.output_stride + v * lanes;
      sums[r][v] = tile.carry != nullptr ? hn::Mul(hn::LoadU(df, before), hn::Set(df, tile.carry[r])) : hn::Zero(df);
    }
  }
  const float* panel = tile.panel;
  for (int64_t word = 0; word < tile.words; ++word, panel += panel_width) {
    Vector right[tile_vectors];
    for (int64_t v = 0; v < tile_vectors; ++v) right[v] = hn::Load(df, panel + v * lanes);
    HWY_UNROLL(6)
    for (int64_t r = 0; r < tile_rows; ++r) {
      const Vector factor = hn::Set(df, left[r][word]);
      for (int64_t v = 0; v < tile_vectors; ++v) {
        if constexpr (Paired) {
          sums[r][v] = add_pair_products(factor, right[v], sums[r][v]);
        } else {
          sums[r][v] = hn::MulAdd(factor, right[v], sums[r][v]);
        }
      }
    }
  }
  float* const output = tile.output;
  const int64_t stride = tile.output_stride;
  HWY_UNROLL(6)
  for (int64_t r = 0; r < tile_rows; ++r) {
    for (int64_t v = 0; v < tile_vectors; ++v) hn::StoreU(sums[r][v], df, output + r * stride + v * lanes);
  }
}

HWY_INLINE void multiply(const Tile& tile, bool paired) {
  paired ? multiply_words<true>(tile) : multiply_words<false>(tile);
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
