// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_INPUTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_INPUTS_INL
#undef KVPRESS_INPUTS_INL
#else
#define KVPRESS_INPUTS_INL
#endif

#include <bit>

#include "ops/cpu/packed/weights-inl.hpp"

// A product's inputs, in the forms that its kernels read. Tokens are cut into tiles, and a tile is [blocks, tokens] of
// one of the structs here, so a kernel finds all of its tokens at fixed distances from one pointer.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

constexpr int64_t block_vectors = block_channels / lanes;
using BlockVectors = Vector[block_vectors];

struct FloatBlock {
  float values[block_channels];

  HWY_INLINE void fill(const BlockVectors& from) {
    for (int64_t v = 0; v < block_vectors; ++v) hn::StoreU(from[v], df, values + v * lanes);
  }
};

/// For processors with a bfloat16 dot product.
struct PairBlock {
  float pairs[block_channels / 2];

  HWY_INLINE void fill(const BlockVectors& from) {
    for (int64_t v = 0; v < block_vectors; v += 2)
      hn::StoreU(to_pairs(from[v], from[v + 1]), df, pairs + v / 2 * lanes);
  }
};

/// For quantized weights: 8-bit codes, so that the products are of integers.
struct ByteBlock {
  int32_t quads[block_quads];
  float scale;  ///< NaN unless all of the inputs are finite
  float sum;    ///< Of the rounded inputs
  float half_sums[2];

  HWY_INLINE void fill(const BlockVectors& from) {
    Vector largest = hn::Zero(df);
    Vector zero_or_nan = hn::Zero(df);
    for (const Vector& vector : from) {
      largest = hn::Max(largest, hn::Abs(vector));
      zero_or_nan = hn::MulAdd(vector, hn::Zero(df), zero_or_nan);
    }
    const float peak = std::max(hn::ReduceMax(df, largest), 1e-30F);
    scale = peak / 127 + hn::ReduceSum(df, zero_or_nan);
    const Vector to_codes = hn::Set(df, 127 / peak);
    constexpr hn::Rebind<int8_t, FloatTag> bytes;
    hn::Vec<decltype(di)> halves[2] = {hn::Zero(di), hn::Zero(di)};
    for (int64_t v = 0; v < block_vectors; ++v) {
      const auto codes = hn::NearestInt(hn::Mul(from[v], to_codes));
      hn::StoreU(hn::DemoteTo(bytes, codes), bytes, reinterpret_cast<int8_t*>(quads) + v * lanes);
      halves[2 * v / block_vectors] = hn::Add(halves[2 * v / block_vectors], codes);
    }
    const auto first = static_cast<float>(hn::ReduceSum(di, halves[0]));
    const auto second = static_cast<float>(hn::ReduceSum(di, halves[1]));
    half_sums[0] = scale * first;
    half_sums[1] = scale * second;
    sum = scale * (first + second);
  }
};

/// The sums that a kernel can keep in registers, beside its weights.
constexpr int64_t most_sums = has_32_registers ? 24 : 12;
constexpr int64_t most_tile_tokens = std::min<int64_t>(12, most_sums / panel_vectors);

/// There are kernels for a few sizes of tile. The last tile is filled up with copies of its last token.
constexpr int64_t tile_size_for(int64_t tokens) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens))), most_tile_tokens);
}

/// Up to `capacity` tokens of a product's input.
template <class Block>
class Tiles {
 public:
  Tiles(int64_t capacity, int64_t columns)
      : columns_(columns),
        blocks_(ceil_div(columns, block_channels)),
        storage_(round_up(capacity, most_tile_tokens) * blocks_ * static_cast<int64_t>(sizeof(Block) / sizeof(float))) {
  }

  Block* tile(int64_t first_token) const { return reinterpret_cast<Block*>(storage_.data()) + first_token * blocks_; }

  /// `input` is [tokens, columns].
  void fill(const float* input, int64_t tokens, int threads) const {
    const int64_t last_tile = (tokens - 1) / most_tile_tokens * most_tile_tokens;
    const int64_t places = last_tile + tile_size_for(tokens - last_tile);
    in_shares(places, last_tile > 0 ? threads : 1, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t place = begin; place < end; ++place) {
        const int64_t first = place - place % most_tile_tokens;
        fill_token(input + std::min(place, tokens - 1) * columns_, tile(first) + (place - first),
                   tile_size_for(tokens - first));
      }
    });
  }

 private:
  HWY_NOINLINE void fill_token(const float* row, Block* block, int64_t stride) const {
    const int64_t columns = columns_;
    for (int64_t channel = 0; channel < columns; channel += block_channels, block += stride) {
      BlockVectors vectors;
      for (int64_t v = 0; v < block_vectors; ++v) {
        const int64_t first = std::min(channel + v * lanes, columns);
        vectors[v] = load(df, row + first, columns - first);
      }
      block->fill(vectors);
    }
  }

  int64_t columns_;
  int64_t blocks_;
  Floats storage_;
};

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
