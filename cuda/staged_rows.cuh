#pragma once

#include "codes.cuh"

// Quantized rows have lengths that allow no wide loads. So a warp copies whole tiles of them to shared memory, ahead of
// their use, and its lanes pick their codes from there.
namespace kvpress::cuda {

constexpr int staged_rows = 16;

/// Room for a tile of rows of up to `RowBytes`, from the multiple of 16 before them to a lane's last word.
template <int RowBytes>
using Stage = Word16[size_t{RowBytes} * staged_rows / sizeof(Word16) + 2];

/// A tile in its stage. The rows after the last hold anything.
struct StagedTile {
  const Word16* stage;
  int skew;  ///< The bytes before its first row
  int row_bytes;

  template <class T>
  __device__ const T* at_byte(int byte) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(stage) + byte);
  }

  /// Of a row that is or ends in one.
  template <class T>
  __device__ T last(int row) const {
    return *at_byte<T>(skew + (row + 1) * row_bytes - static_cast<int>(sizeof(T)));
  }

  /// The raised levels of some rows from `first_channel` on, four in a word.
  template <int Rows, int Words>
  __device__ void read_levels(int bits, const int (&rows)[Rows], int first_channel,
                              uint32_t (&raised)[Rows][Words]) const {
    for_code_width(bits, [&](auto width) {
      for (int k = 0; k < Rows; ++k) {
        const unsigned bit = 8 * (skew + rows[k] * row_bytes) + first_channel * decltype(width)::value;
        const auto* const words = at_byte<uint32_t>(0) + bit / 32;
        Codes<decltype(width)::value, 4 * Words> codes;
        for (int i = 0; i < codes.word_count; ++i) codes.words[i] = __funnelshift_r(words[i], words[i + 1], bit);
        for (int i = 0; i < Words; ++i) raised[k][i] = codes.raised_levels(i);
      }
    });
  }
};

/// The rows of a plane, of an even number of bytes, from `begin` to `end`. Tiles start at multiples of `staged_rows`
/// after `begin`, so all have one skew.
class RowsToStage {
 public:
  __device__ RowsToStage(const void* rows, int row_bytes, int begin, int end)
      : row_bytes_(row_bytes), count_(end - begin) {
    const std::byte* const first = static_cast<const std::byte*>(rows) + int64_t{begin} * row_bytes;
    skew_ = static_cast<int>(reinterpret_cast<uintptr_t>(first) % sizeof(Word16));
    aligned_ = first - skew_;  // Allocations are aligned, so this is within the plane's.
  }

  __device__ int count() const { return count_; }

  /// The whole warp must call it. Beyond the end it copies nothing.
  template <int Words>
  __device__ void start_copying(int first_row, Word16 (&stage)[Words]) const {
    constexpr int word_bytes = sizeof(Word16);
    const int own = static_cast<int>(threadIdx.x) % warp_lanes * word_bytes;
    std::byte* const to = reinterpret_cast<std::byte*>(stage) + own;
    const std::byte* const from = aligned_ + int64_t{first_row} * row_bytes_ + own;
    const int rows_left = count_ - first_row;
    if (rows_left <= 0) return;
    const int bytes = skew_ + lesser(staged_rows, rows_left) * row_bytes_ - own;
    if (rows_left >= 2 * staged_rows) {  // The last word may reach into the next tile, which saves instructions.
#pragma unroll
      for (int byte = 0; byte < Words * word_bytes; byte += warp_lanes * word_bytes) {
        if (byte < bytes) start_copy(to + byte, from + byte, word_bytes);
      }
      return;
    }
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += warp_lanes * word_bytes)
      start_copy(to + byte, from + byte, lesser(word_bytes, bytes - byte));
  }

  __device__ StagedTile tile_in(const Word16* stage) const { return {stage, skew_, row_bytes_}; }

 private:
  const std::byte* aligned_;
  int skew_;
  int row_bytes_;
  int count_;
};

}  // namespace kvpress::cuda
