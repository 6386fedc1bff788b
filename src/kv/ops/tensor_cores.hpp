#pragma once

#include <ATen/ceil_div.h>

#include <algorithm>
#include <kvpress/ops/cached_heads.hpp>

// What tensor cores can multiply.
namespace kvpress::ops {

/// They read a row in words of this many channels.
constexpr int64_t word_channels = 8;
inline int64_t in_whole_words(int64_t dim) { return at::round_up(dim, word_channels); }

/// Of a 16-bit tensor whose last dimension is contiguous.
inline bool has_aligned_words(const at::Tensor& vectors) {
  const auto is_whole = [](int64_t channels) { return channels % word_channels == 0; };
  return is_whole(vectors.size(-1)) && std::ranges::all_of(vectors.strides().slice(0, vectors.dim() - 1), is_whole) &&
         reinterpret_cast<uintptr_t>(vectors.const_data_ptr()) % (2 * word_channels) == 0;
}

/// Both sides must have one type. The queries are fewer, so they take that of the `open` part, if it has 16 bits.
inline at::ScalarType product_type(at::ScalarType of_queries, const CachedHeads& open) {
  return open.format.bits() == 16 ? open.keys.scalar_type() : of_queries;
}

}  // namespace kvpress::ops
