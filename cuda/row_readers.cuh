#pragma once

#include "calibrated.cuh"
#include "codes.cuh"

// How a lane reads its eight channels of stored rows. load() only asks for the bytes, and unpack() first needs them, so
// other work can pass the time between the two. A lane beyond the row gets its first channels.
namespace kvpress::cuda {

/// Returns choose(the number of neighbouring lanes that read a row together), which it gets as a type.
template <class Choose>
auto for_row_lanes(int64_t dim, const Choose& choose) {
  const int64_t lanes = ceil_div(dim, lane_channels);
  if (lanes <= 4) return choose(std::integral_constant<int, 4>());
  if (lanes <= 8) return choose(std::integral_constant<int, 8>());
  return lanes <= 16 ? choose(std::integral_constant<int, 16>()) : choose(std::integral_constant<int, warp_lanes>());
}

/// The keys or the values of a run.
struct StoredRows {
  const std::byte* rows;
  RowTypeByte stored_type;
  int dim;

  __device__ RowType type() const { return static_cast<RowType>(stored_type); }
  __device__ bool is_quantized() const { return type() >= RowType::int8; }

  // Of a quantized type.
  __device__ int bits() const {
    if (type() == RowType::int8) return 8;
    return type() == RowType::int4 ? 4 : (type() == RowType::int3 ? 3 : 2);
  }
  __device__ int row_bytes() const { return (dim + 15) / 16 * 2 * bits() + 2; }

  __device__ bool has_words_of(RowType wanted) const {
    return type() == wanted && dim % lane_channels == 0 && reinterpret_cast<uintptr_t>(rows) % sizeof(Word16) == 0;
  }
};

/// Rows of a 16-bit type that allow 16-byte loads.
template <RowType Type>
class WordRows {
 public:
  static constexpr int keys_in_flight = 4;
  using Stored = Word16;

  __device__ WordRows(const StoredRows& plane, int channel)
      : start_(plane.rows + (channel < plane.dim ? 2 * channel : 0)), row_bytes_(2 * plane.dim) {}

  __device__ Stored load(unsigned row) const {
    Word16 word;
    read_only(start_ + uint64_t{row} * row_bytes_, word.parts);
    return word;
  }
  __device__ Eight unpack(const Stored& stored) const { return widen(stored, Type); }

 private:
  const std::byte* start_;
  unsigned row_bytes_;
};

/// Rows of any format, more slowly.
class AnyRows {
 public:
  static constexpr int keys_in_flight = 1;
  using Stored = Eight;

  __device__ AnyRows(const StoredRows& plane, int channel)
      : plane_(plane), channel_(channel < plane.dim ? channel : 0) {}

  __device__ Stored load(unsigned row) const {
    if (plane_.is_quantized())
      return for_code_width(plane_.bits(), [&](auto bits) { return load_coded<decltype(bits)::value>(row); });
    return load_eight(plane_.rows, plane_.type(), int64_t{row} * plane_.dim + channel_, plane_.dim - channel_);
  }
  __device__ static Eight unpack(const Stored& stored) { return stored; }

 private:
  /// The length of a row allows only 2-byte loads.
  template <int Bits>
  __device__ Eight load_coded(unsigned row) const {
    const auto* const halves = reinterpret_cast<const uint16_t*>(plane_.rows + uint64_t{row} * plane_.row_bytes());
    const int first_bit = channel_ * Bits;
    const uint16_t* const own = halves + first_bit / 16;
    // Two halves are always within the row, as the scale follows the codes.
    Codes<Bits, lane_channels> codes;
    for (ptrdiff_t i = 0; i < codes.word_count; ++i)
      codes.words[i] = (__ldg(own + 2 * i) | uint32_t{__ldg(own + 2 * i + 1)} << 16) >> first_bit % 16;
    const float step = level_step(Bits) * widen(__ldg(halves + plane_.row_bytes() / 2 - 1), RowType::bfloat16);
    Eight vector;
    for (int c = 0; c < lane_channels; ++c)
      vector[c] =
          (static_cast<float>(codes.raised_levels(c / 4) >> c % 4 * 8 & 0xFF) - level_raise + level_fraction(Bits)) *
          step;
    return vector;
  }

  StoredRows plane_;
  int channel_;
};

}  // namespace kvpress::cuda
