#include "ops/cpu/kernels/parallel.hpp"
#include "ops/cpu/packed/code_block.hpp"
#include "ops/cpu/packed/packed.hpp"

namespace kvpress::ops::cpu {
namespace {

constexpr uint32_t each_byte = 0x01010101;

template <class Number>
Number number_at(const std::byte* place) {
  Number number{};
  std::memcpy(&number, place, sizeof(number));
  return number;
}

/// `count` bits of each of the four bytes at `place`, from bit `first` on.
uint32_t bits_of_four(const std::byte* place, int64_t first, int64_t count) {
  return number_at<uint32_t>(place) >> first & each_byte * ((1U << count) - 1);
}

// One span of one row, as GGUF stores it. quad() gives four codes, and factor() what multiplies a term in a group.
template <WeightType Type>
struct StoredSpan;

template <>
struct StoredSpan<WeightType::q8_0> {
  static constexpr int64_t bytes = 34;
  static constexpr int64_t terms_offset = 0;
  static uint32_t quad(const std::byte* span, int64_t /*block*/, int64_t quad) {
    return number_at<uint32_t>(span + 2 + 4 * quad) ^ 0x80 * each_byte;
  }
};

template <>
struct StoredSpan<WeightType::q4_0> {
  static constexpr int64_t bytes = 18;
  static constexpr int64_t terms_offset = 0;
  static uint32_t quad(const std::byte* span, int64_t /*block*/, int64_t quad) {
    return bits_of_four(span + 2 + 4 * (quad % 4), 4 * (quad / 4), 4);
  }
};

template <>
struct StoredSpan<WeightType::q5_0> {
  static constexpr int64_t bytes = 22;
  static constexpr int64_t terms_offset = 0;
  static uint32_t quad(const std::byte* span, int64_t /*block*/, int64_t quad) {
    // The product moves each of four bits to a byte of its own.
    const uint32_t high = (number_at<uint32_t>(span + 2) >> (4 * quad) & 15) * 0x00204081 & each_byte;
    return bits_of_four(span + 6 + 4 * (quad % 4), 4 * (quad / 4), 4) | high << 4;
  }
};

/// Sixteen factors of 6 bits in 12 bytes. Those of the last four groups have their top bits in those of the first.
struct SixBitFactors {
  static constexpr int64_t terms_offset = 0;
  static std::byte factor(const std::byte* span, int64_t term, int64_t group) {
    const std::byte first = span[4 + 4 * term + group % 4];
    if (group < 4) return first & std::byte{63};
    return (span[8 + group] >> (4 * term) & std::byte{15}) | first >> 6 << 4;
  }
};

template <>
struct StoredSpan<WeightType::q4_k> : SixBitFactors {
  static constexpr int64_t bytes = 144;
  static uint32_t quad(const std::byte* span, int64_t block, int64_t quad) {
    return bits_of_four(span + 16 + 32 * (block / 2) + 4 * quad, 4 * (block % 2), 4);
  }
};

template <>
struct StoredSpan<WeightType::q5_k> : SixBitFactors {
  static constexpr int64_t bytes = 176;
  static uint32_t quad(const std::byte* span, int64_t block, int64_t quad) {
    return bits_of_four(span + 48 + 32 * (block / 2) + 4 * quad, 4 * (block % 2), 4) |
           bits_of_four(span + 16 + 4 * quad, block, 1) << 4;
  }
};

template <>
struct StoredSpan<WeightType::q6_k> {
  static constexpr int64_t bytes = 210;
  static constexpr int64_t terms_offset = 208;
  static std::byte factor(const std::byte* span, int64_t /*term*/, int64_t group) { return span[192 + group]; }
  static uint32_t quad(const std::byte* span, int64_t block, int64_t quad) {
    const int64_t half = block / 4;
    return bits_of_four(span + 64 * half + 32 * (block % 2) + 4 * quad, 4 * (block % 4 / 2), 4) |
           bits_of_four(span + 128 + 32 * half + 4 * quad, 2 * (block % 4), 2) << 4;
  }
};

/// `stored` is the span in the first of `rows` rows.
template <WeightType Type>
void pack_span(const std::byte* stored, int64_t rows, int64_t row_bytes, std::byte* span) {
  using Stored = StoredSpan<Type>;
  constexpr WeightLayout layout = layout_of(Type);
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* const own = stored + row * row_bytes;
    for (int64_t term = 0; term < layout.terms(); ++term) {
      std::memcpy(span + layout.term_offset(term) + 2 * row, own + Stored::terms_offset + 2 * term, 2);
      if constexpr (layout.has_factors()) {
        for (int64_t group = 0; group < layout.span / layout.group; ++group)
          span[layout.factor_offset(term, group) + row] = Stored::factor(own, term, group);
      }
    }
  }
  for (int64_t block = 0; block < layout.blocks(); ++block) {
    CodeBlock codes;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t quad = 0; quad < block_quads; ++quad)
        codes.quads[quad][row] = Stored::quad(stored + row * row_bytes, block, quad);
    }
    codes.write_to<layout.bits>(span + layout.block_offset(block));
  }
}

/// Transposes rows of `row_bytes` in pieces of `Size` bytes. The last piece may be cut short.
template <int64_t Size>
void interleave(const std::byte* stored, int64_t rows, int64_t row_bytes, std::byte* panel) {
  const int64_t whole = row_bytes / Size * Size;
  for (int64_t offset = 0; offset < whole; offset += Size, panel += Size * panel_rows) {
    for (int64_t row = 0; row < rows; ++row) std::memcpy(panel + Size * row, stored + row * row_bytes + offset, Size);
  }
  for (int64_t row = 0; row < rows && whole < row_bytes; ++row)
    std::memcpy(panel + Size * row, stored + row * row_bytes + whole, row_bytes - whole);
}

template <WeightType Type>
void pack_panel(const std::byte* all_rows, const Panels& target, int64_t index) {
  constexpr WeightLayout layout = layout_of(Type);
  const int64_t first = index * panel_rows;
  const int64_t rows = std::min(panel_rows, target.rows - first);
  std::byte* const panel = target.panel(index);
  std::memset(panel, 0, target.panel_bytes());
  if constexpr (layout.is_quantized()) {
    const int64_t spans = layout.spans(target.columns);
    const int64_t row_bytes = spans * StoredSpan<Type>::bytes;
    for (int64_t span = 0; span < spans; ++span) {
      pack_span<Type>(all_rows + first * row_bytes + span * StoredSpan<Type>::bytes, rows, row_bytes,
                      panel + span * layout.span_bytes());
    }
  } else {
    const int64_t row_bytes = target.columns * layout.bits / 8;
    interleave<Type == WeightType::float16 ? 2 : 4>(all_rows + first * row_bytes, rows, row_bytes, panel);
  }
}

}  // namespace

void pack_rows(const std::byte* rows, const Panels& target, int threads) {
  with_weight_type(target.type, [&](auto type) {
    in_shares(target.count(), threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t index = begin; index < end; ++index) pack_panel<decltype(type)::value>(rows, target, index);
    });
  });
}

}  // namespace kvpress::ops::cpu
