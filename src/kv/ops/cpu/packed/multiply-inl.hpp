// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_MULTIPLY_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_MULTIPLY_INL
#undef KVPRESS_MULTIPLY_INL
#else
#define KVPRESS_MULTIPLY_INL
#endif

#include "ops/cpu/packed/inputs-inl.hpp"

// The products of a few panels and a tile of tokens. Each result is summed in the same order whatever the tile's size,
// so for one form of input, a batch changes no bit.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

/// One core gets more from memory by reading several places at once than by reading one.
constexpr int64_t task_panels = 4;
constexpr int64_t task_width = task_panels * panel_rows;

/// Which bytes a kernel asks for before it needs them, counted from each of its panels' start.
struct Lookahead {
  int64_t start = 0;
  int64_t per_block = 0;
};

struct Pass {
  const std::byte* const* panels;  ///< task_panels of them
  int64_t count;                   ///< Of those whose results are wanted
  int64_t spans;
  Lookahead lookahead;
  float* output;  ///< [tile's tokens, task_width]
};

/// A vector for each token and each `lanes` rows. Unless every index is a constant, GCC keeps them in memory.
template <class Sum, int Tokens, int Vectors>
struct Sums {
  Sum of[Tokens][Vectors];

  HWY_INLINE explicit Sums(Sum zero) {
    each([&](int t, int v) KVPRESS_INLINE { of[t][v] = zero; });
  }

  static HWY_INLINE void each(const auto& work) {
    HWY_UNROLL(12)
    for (int t = 0; t < Tokens; ++t) {
      HWY_UNROLL(16)
      for (int v = 0; v < Vectors; ++v) work(t, v);
    }
  }

  /// of[t][v] = add(of[t][v], weights(v), input(t))
  HWY_INLINE void add_products(const auto& weights, const auto& input, const auto& add) {
    decltype(weights(0)) loaded[Vectors];
    HWY_UNROLL(16)
    for (int v = 0; v < Vectors; ++v) loaded[v] = weights(v);
    each([&](int t, int v) KVPRESS_INLINE { of[t][v] = add(of[t][v], loaded[v], input(t)); });
  }

  HWY_INLINE void write_to(float* output) const {
    each([&](int t, int v) KVPRESS_INLINE { hn::Store(of[t][v], df, output + t * task_width + v * lanes); });
  }
};

/// Where the vectors of a pass lie.
template <int Count>
struct PassPanels {
  static constexpr int vectors = Count * panel_vectors;
  const std::byte* starts[Count];

  HWY_INLINE PassPanels(const Pass& pass, int64_t first) { std::copy_n(pass.panels + first, Count, starts); }
  HWY_INLINE const std::byte* at(int vector, int64_t offset) const { return starts[vector / panel_vectors] + offset; }
  static constexpr int64_t row(int vector) { return vector % panel_vectors * lanes; }
  HWY_INLINE void prefetch(int64_t offset) const {
    HWY_UNROLL(4)
    for (int panel = 0; panel < Count; ++panel) hwy::Prefetch(starts[panel] + offset);
  }
};

template <WeightType Type, int Tokens, int Count, class Block>
HWY_NOINLINE void multiply_floats(const Pass& pass, int64_t first_panel, const Block* input) {
  static constexpr WeightLayout layout = layout_of(Type);
  constexpr int64_t line_channels = 32 / layout.bits;
  // Widening both halves of a bfloat16 word in one loop takes more than 16 registers, so a block is swept twice.
  constexpr int sweeps = Type == WeightType::bfloat16 && std::is_same_v<Block, FloatBlock> && !has_32_registers ? 2 : 1;
  const PassPanels<Count> panels(pass, first_panel);
  Sums<Vector, Tokens, PassPanels<Count>::vectors> sums(hn::Zero(df));
  int64_t ahead = pass.lookahead.start;
  for (int64_t block = 0; block < pass.spans; ++block, input += Tokens, ahead += pass.lookahead.per_block) {
    unrolled<sweeps>([&](auto sweep) KVPRESS_INLINE {
      for (int64_t line = 0; line < layout.bits; ++line) {
        const int64_t offset = block * layout.span_bytes() + line * line_bytes;
        panels.prefetch(ahead + (sweep * layout.bits + line) * (line_bytes / sweeps));
        if constexpr (std::is_same_v<Block, PairBlock>) {
          sums.add_products([&](int v) KVPRESS_INLINE { return words_of(panels.at(v, offset), 0, panels.row(v)); },
                            [&](int t) KVPRESS_INLINE { return hn::Set(df, input[t].pairs[line]); },
                            [](Vector sum, Words weights, Vector pair)
                                KVPRESS_INLINE { return add_pair_products(hn::BitCast(df, weights), pair, sum); });
        } else {
          HWY_UNROLL(2)
          for (int64_t c = sweep; c < line_channels; c += sweeps) {
            sums.add_products(
                [&](int v) KVPRESS_INLINE { return float_weights<Type>(panels.at(v, offset), c, panels.row(v)); },
                [&](int t) KVPRESS_INLINE { return hn::Set(df, input[t].values[line * line_channels + c]); },
                [](Vector sum, Vector weights, Vector value)
                    KVPRESS_INLINE { return hn::MulAdd(weights, value, sum); });
          }
        }
      }
    });
  }
  sums.write_to(pass.output + first_panel * panel_rows);
}

/// Adds the products of `Quads` quads from `First` on to `dots`. codes(quad, v) gives codes of `Bits` bits, which count
/// `worth` times.
template <int64_t Bits, int First, int Quads, int Tokens, int Vectors>
HWY_INLINE void add_quads(const auto& codes, int16_t worth, const ByteBlock* input,
                          Sums<Integers, Tokens, Vectors>& dots) {
  const auto add_each_quad = [&](auto& sums, const auto& add) KVPRESS_INLINE {
    unrolled<Quads>([&](auto index) KVPRESS_INLINE {
      constexpr int quad = First + decltype(index)::value;
      sums.add_products([&](int v)
                            KVPRESS_INLINE { return hn::BitCast(du8, codes(std::integral_constant<int, quad>(), v)); },
                        [&](int t) KVPRESS_INLINE { return hn::BitCast(di8, hn::Set(di, input[t].quads[quad])); }, add);
    });
  };
  constexpr int quads_in_16_bits = 1 << 7 >> Bits;
  if constexpr (has_byte_dot_product) {
    add_each_quad(dots, [](Integers sum, auto weights, auto inputs)
                            KVPRESS_INLINE { return hn::SumOfMulQuadAccumulate(di, weights, inputs, sum); });
  } else if constexpr (quads_in_16_bits == 0) {
    const Words nibbles = hn::Set(du, 0x0F0F0F0F);
    const auto low = [&](auto quad, int v) KVPRESS_INLINE { return hn::And(codes(quad, v), nibbles); };
    const auto high = [&](auto quad, int v)
                          KVPRESS_INLINE { return hn::And(hn::ShiftRight<4>(codes(quad, v)), nibbles); };
    add_quads<4, First, Quads>(low, 1, input, dots);
    HWY_FENCE;
    add_quads<4, First, Quads>(high, 16, input, dots);
  } else if constexpr (Quads > quads_in_16_bits) {
    add_quads<Bits, First, Quads / 2>(codes, worth, input, dots);
    add_quads<Bits, First + Quads / 2, Quads / 2>(codes, worth, input, dots);
  } else {
    Sums<hn::Vec<decltype(di16)>, Tokens, Vectors> narrow(hn::Zero(di16));
    add_each_quad(narrow, [](auto sum, auto weights, auto inputs) KVPRESS_INLINE {
      return in_order(hn::Add(sum, hn::SatWidenMulPairwiseAdd(di16, weights, inputs)));
    });
    dots.each([&](int t, int v) KVPRESS_INLINE {
      dots.of[t][v] = hn::Add(dots.of[t][v], hn::WidenMulPairwiseAdd(di, narrow.of[t][v], hn::Set(di16, worth)));
    });
  }
}

template <WeightType Type, int Tokens, int Count>
HWY_NOINLINE void multiply_codes(const Pass& pass, int64_t first_panel, const ByteBlock* input) {
  static constexpr WeightLayout layout = layout_of(Type);
  constexpr int groups = block_channels / layout.group;
  constexpr int vectors = PassPanels<Count>::vectors;
  const PassPanels<Count> panels(pass, first_panel);
  float* const HWY_RESTRICT output = pass.output + first_panel * panel_rows;
  Sums<Vector, Tokens, vectors>(hn::Zero(df)).write_to(output);
  const Lookahead lookahead = pass.lookahead;
  const int64_t blocks = pass.spans * layout.blocks();
  for (int64_t index = 0; index < blocks; ++index, input += Tokens) {
    const int64_t span = index / layout.blocks() * layout.span_bytes();
    const int64_t block = index % layout.blocks();
    HWY_UNROLL(9)
    for (int64_t line = 0; line <= layout.bits; ++line)
      panels.prefetch(lookahead.start + index * lookahead.per_block + line * line_bytes);
    const auto codes = [&](auto quad, int v) KVPRESS_INLINE {
      return quad_of<layout.bits, decltype(quad)::value>(panels.at(v, span + layout.block_offset(block)),
                                                         panels.row(v));
    };
    unrolled<groups>([&](auto group_constant) KVPRESS_INLINE {
      constexpr int group = decltype(group_constant)::value;
      HWY_FENCE;  // Or GCC mixes the groups, for which the registers do not suffice.
      Sums<Integers, Tokens, vectors> dots(hn::Zero(di));
      add_quads<layout.bits, group * block_quads / groups, block_quads / groups>(codes, 1, input, dots);
      HWY_UNROLL(16)
      for (int v = 0; v < vectors; ++v) {
        const GroupTerms terms = terms_of<Type>(panels.at(v, span), block * groups + group, panels.row(v));
        HWY_UNROLL(12)
        for (int t = 0; t < Tokens; ++t) {
          float* const sum = output + t * task_width + v * lanes;
          const Vector input_sum = hn::Set(df, groups == 1 ? input[t].sum : input[t].half_sums[group]);
          const Vector products = hn::Mul(hn::ConvertTo(df, dots.of[t][v]), hn::Set(df, input[t].scale));
          hn::Store(hn::MulAdd(products, terms.scale, hn::NegMulAdd(input_sum, terms.offset, hn::Load(df, sum))), df,
                    sum);
        }
      }
    });
  }
}

/// Multiplies task_panels panels and a tile of `Tokens` tokens, as many panels at once as the registers allow.
template <WeightType Type, int Tokens, class Block>
HWY_INLINE void multiply_tile(const Pass& task, const Block* input) {
  constexpr int count = std::bit_floor<uint64_t>(std::min(task_panels, most_sums / Tokens / panel_vectors));
  for (int64_t first = 0; first < task.count; first += count) {
    if constexpr (std::is_same_v<Block, ByteBlock>) {
      multiply_codes<Type, Tokens, count>(task, first, input);
    } else {
      multiply_floats<Type, Tokens, count>(task, first, input);
    }
  }
}

/// The same for the tile that holds the first of `tokens` tokens.
template <WeightType Type, class Block>
HWY_INLINE void multiply_tokens(const Pass& task, const Block* input, int64_t tokens) {
  const int64_t size = tile_size_for(tokens);
  if (size == most_tile_tokens) return multiply_tile<Type, most_tile_tokens>(task, input);
  unrolled<std::bit_width<uint64_t>(most_tile_tokens - 1)>([&](auto power) KVPRESS_INLINE {
    constexpr int tile_tokens = 1 << decltype(power)::value;
    if (size == tile_tokens) multiply_tile<Type, tile_tokens>(task, input);
  });
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
