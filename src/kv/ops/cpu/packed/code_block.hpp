#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include "ops/weight_type.hpp"

namespace kvpress::ops::cpu {

/// The codes of one block of a panel, a byte each, on their way into it.
struct CodeBlock {
  using Line = std::array<uint32_t, panel_rows>;
  std::array<Line, block_quads> quads{};

  template <int64_t Bits>
  void write_to(std::byte* block) const {
    if constexpr (Bits == 8) {
      std::memcpy(block, quads.data(), sizeof(quads));
    } else {
      constexpr int64_t high_bits = Bits - 4;
      std::array<Line, Bits> lines{};
      for (int64_t quad = 0; quad < block_quads; ++quad) {
        const int64_t place = quad * high_bits;
        for (int64_t row = 0; row < panel_rows; ++row) {
          lines[quad / 2][row] |= (quads[quad][row] & 0x0F0F0F0F) << (4 * (quad % 2));
          if constexpr (high_bits > 0) lines[4 + place / 8][row] |= (quads[quad][row] & 0xF0F0F0F0) >> 4 << (place % 8);
        }
      }
      std::memcpy(block, lines.data(), sizeof(lines));
    }
  }
};

/// Calls work(type) with the type as a compile-time constant.
inline void with_weight_type(WeightType type, const auto& work) {
  using enum WeightType;
  [&]<WeightType... Each>() {
    ((type == Each ? work(std::integral_constant<WeightType, Each>()) : void()), ...);
  }.template operator()<float32, bfloat16, float16, q8_0, q4_0, q5_0, q4_k, q5_k, q6_k>();
}

}  // namespace kvpress::ops::cpu
