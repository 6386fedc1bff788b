#pragma once

#include <zlib.h>

#include <cstdint>
#include <string_view>

namespace kvpress::detail {

/// Derives an unrelated seed from `state` and `part`, with SplitMix64's output function.
constexpr uint64_t mix(uint64_t state, uint64_t part) {
  uint64_t z = state * 0xD1342543DE82EF95 + (part + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

/// Continues a digest with the length and the CRC-32 of `bytes`. It detects accidents, not forgeries. Stored files
/// depend on this and on mix(), so neither may change.
inline uint64_t digest(uint64_t state, std::string_view bytes) {
  const uLong crc = bytes.empty() ? 0 : crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  return mix(mix(state, bytes.size()), crc);
}

}  // namespace kvpress::detail
