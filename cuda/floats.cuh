#pragma once

#include "common.cuh"

// Numbers of any floating type, as float32.
namespace kvpress::cuda {

__device__ inline float widen(uint32_t bits, RowType type) {
  return type == RowType::bfloat16 ? __uint_as_float(bits << 16) : half_to_float(static_cast<uint16_t>(bits));
}

/// To the nearest number of a 16-bit type, and of two the even one.
__device__ inline uint16_t narrow(float value, RowType type) {
  if (type == RowType::float16) return float_to_half(value);
  const uint32_t bits = __float_as_uint(value);
  return static_cast<uint16_t>(isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/// What is left of `value` once it has been stored as `type`.
__device__ inline float rounded(float value, RowType type) {
  return type == RowType::float32 ? value : widen(narrow(value, type), type);
}

__device__ inline float load_float(const std::byte* data, RowType type, int64_t index) {
  if (type == RowType::float32) return reinterpret_cast<const float*>(data)[index];
  return widen(reinterpret_cast<const uint16_t*>(data)[index], type);
}

__device__ inline void store_float(std::byte* data, RowType type, int64_t index, float value) {
  if (type == RowType::float32) {
    reinterpret_cast<float*>(data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(data)[index] = narrow(value, type);
  }
}

constexpr int lane_channels = 8;

/// The neighbouring channels that one lane holds. In a 16-bit type they are one 16-byte load.
struct Eight {
  float channels[lane_channels];

  __device__ float& operator[](int c) { return channels[c]; }
  __device__ float operator[](int c) const { return channels[c]; }
};

__device__ inline Eight widen(const Word16& word, RowType type) {
  Eight wide;
  for (int c = 0; c < lane_channels; c += 2) {
    const uint32_t pair = word.parts[c / 2];
    wide[c] = widen(pair, type);
    wide[c + 1] = type == RowType::bfloat16 ? __uint_as_float(pair & 0xFFFF0000) : widen(pair >> 16, type);
  }
  return wide;
}

template <class Byte>
__device__ Byte* element_at(Byte* data, RowType type, int64_t index) {
  return data + index * (type == RowType::float32 ? 4 : 2);
}

__device__ inline bool allows_words(const std::byte* start, int64_t count) {
  return count >= lane_channels && reinterpret_cast<uintptr_t>(start) % sizeof(Word16) == 0;
}

/// The numbers from `index` on, of which only the first `count` exist. The others are 0.
__device__ inline Eight load_eight(const std::byte* data, RowType type, int64_t index, int64_t count) {
  const std::byte* const start = element_at(data, type, index);
  Eight loaded;
  if (!allows_words(start, count)) {
    for (int c = 0; c < lane_channels; ++c) loaded[c] = c < count ? load_float(start, type, c) : 0;
    return loaded;
  }
  const Word16 first = reinterpret_cast<const Word16*>(start)[0];
  if (type != RowType::float32) return widen(first, type);
  const Word16 second = reinterpret_cast<const Word16*>(start)[1];
  for (int c = 0; c < 4; ++c) {
    loaded[c] = __uint_as_float(first.parts[c]);
    loaded[c + 4] = __uint_as_float(second.parts[c]);
  }
  return loaded;
}

/// Stores the first `count` of `values`.
__device__ inline void store_eight(std::byte* data, RowType type, int64_t index, int64_t count, const Eight& values) {
  std::byte* const start = element_at(data, type, index);
  if (type == RowType::float32 || !allows_words(start, count)) {
    for (int c = 0; c < lane_channels; ++c) {
      if (c < count) store_float(start, type, c, values[c]);
    }
    return;
  }
  Word16 word;
  for (int c = 0; c < lane_channels; c += 2)
    word.parts[c / 2] = narrow(values[c], type) | uint32_t{narrow(values[c + 1], type)} << 16;
  *reinterpret_cast<Word16*>(start) = word;
}

}  // namespace kvpress::cuda
