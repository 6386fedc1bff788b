#pragma once

#include "floats.cuh"
#include "ops/levels.hpp"

// From the codes of quantized rows to their levels, four at a time and in registers.
namespace kvpress::cuda {

/// Returns choose(`bits`), which it gets as a type.
template <class Choose>
__device__ auto for_code_width(int bits, const Choose& choose) {
  if (bits == 8) return choose(std::integral_constant<int, 8>());
  if (bits == 4) return choose(std::integral_constant<int, 4>());
  return bits == 3 ? choose(std::integral_constant<int, 3>()) : choose(std::integral_constant<int, 2>());
}

// A code stands for (its raised level − level_raise + level_fraction) × level_step. A raised level is an unsigned byte.
constexpr int level_raise = 128;
constexpr float eight_bit_step = ops::level_step(8);
constexpr float narrow_step = ops::level_step(4);

__device__ inline float level_fraction(int bits) { return bits == 8 ? level_raise - ops::middle_of_eight_bits : 0; }

__device__ inline float level_step(int bits) { return bits == 8 ? eight_bit_step : narrow_step; }

/// Of the four codes from `first` on, a byte each: `sign` times the level, plus `raise`.
template <int Bits>
constexpr uint32_t level_bytes(size_t first, int sign, int raise) {
  constexpr auto levels = ops::narrow_levels<Bits>();
  uint32_t bytes = 0;
  for (size_t i = 0; i < 4; ++i)
    bytes |= static_cast<uint32_t>(sign * levels[(first + i) % levels.size()] + raise) << 8 * i;
  return bytes;
}

template <int Bits, size_t First, int Sign = 1, int Raise = 0>
constexpr uint32_t level_word = level_bytes<Bits>(First, Sign, Raise);

/// `Count` codes as one stream of bits, lowest first.
template <int Bits, int Count>
struct Codes {
  static constexpr int word_count = (Bits * Count + 31) / 32;
  uint32_t words[word_count];

  /// Of the four codes from 4 × `index` on, a byte each.
  __device__ uint32_t raised_levels(int index) const {
    if constexpr (Bits == 8) {
      return words[index];
    } else if constexpr (Bits == 4) {
      // Each look-up gives the sizes of eight levels, and 0 for the codes of the others.
      const uint32_t codes = words[index / 2] >> index % 2 * 16;
      const uint32_t flipped = (words[index / 2] ^ 0x88888888) >> index % 2 * 16;
      return level_raise * 0x01010101U - choose_bytes(level_word<4, 0, -1>, level_word<4, 4, -1>, codes) +
             choose_bytes(level_word<4, 8>, level_word<4, 12>, flipped);
    } else {
      const int bit = 4 * Bits * index;
      uint32_t codes = __funnelshift_r(words[bit / 32], words[lesser(bit / 32 + 1, word_count - 1)], bit % 32);
      // Each code moves into four bits of its own.
      constexpr uint32_t two = (1 << 2 * Bits) - 1;
      constexpr uint32_t one_of_each = ((1 << Bits) - 1) * 0x101;
      codes = (codes & two) | (codes >> 2 * Bits & two) << 8;
      codes = (codes & one_of_each) | (codes >> Bits & one_of_each) << 4;
      return choose_bytes(level_word<Bits, 0, 1, level_raise>, level_word<Bits, 4, 1, level_raise>, codes);
    }
  }
};

/// The bytes `Low` and `High` of four raised levels, lowered again, as a pair of float16 numbers.
template <int Low, int High>
__device__ uint32_t level_pair(uint32_t raised) {
  const uint32_t above_1024 = choose_bytes(raised, 0x64, 0x4040 | High << 8 | Low);
  return add_to_halves(above_1024, -1024 - level_raise);
}

}  // namespace kvpress::cuda
