#pragma once

#include "calibrated.cuh"

// How a lane reads its eight channels of stored rows. load() only asks for the bytes, and
// unpack() first needs them, so other work can pass the time between the two. A row is scale() times its channels.
namespace kvpress::cuda {

/// Returns choose(the number of neighbouring lanes that read a row together), which it gets as a type.
template <class Choose>
auto for_row_lanes(int64_t dim, const Choose& choose) {
  const int64_t lanes = ceil_div(dim, lane_channels);
  if (lanes <= 4) return choose(std::integral_constant<int, 4>());
  if (lanes <= 8) return choose(std::integral_constant<int, 8>());
  return lanes <= 16 ? choose(std::integral_constant<int, 16>()) : choose(std::integral_constant<int, warp_lanes>());
}

/// One lane's place in a plane.
struct LaneInPlane {
  const std::byte* rows;
  RowTypeByte stored_type;
  int dim;
  int channel;           ///< Less than dim
  const Levels* levels;  ///< Where lanes can look up different ones at once

  __device__ RowType type() const { return static_cast<RowType>(stored_type); }
  __device__ bool is_quantized() const { return type() >= RowType::int8; }

  /// Of a quantized type.
  __device__ int bits() const {
    if (type() == RowType::int8) return 8;
    return type() == RowType::int4 ? 4 : (type() == RowType::int3 ? 3 : 2);
  }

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

  __device__ explicit WordRows(const LaneInPlane& lane)
      : start_(lane.rows + 2 * static_cast<ptrdiff_t>(lane.channel)), row_bytes_(2 * lane.dim) {}

  __device__ Stored load(unsigned row) const {
    Word16 word;
    read_only(start_ + uint64_t{row} * row_bytes_, word.parts);
    return word;
  }
  __device__ Eight unpack(const Stored& stored) const { return widen(stored, Type); }
  __device__ static float scale(const Stored& /*stored*/) { return 1; }

 private:
  const std::byte* start_;
  unsigned row_bytes_;
};

/// Calibrated rows with codes of up to `MostBits`. Their length allows only 2-byte loads.
template <int MostBits>
class CodedRows {
 public:
  static constexpr int keys_in_flight = MostBits == 8 ? 2 : 4;
  struct Stored {
    uint32_t halves[MostBits / 2];
    uint32_t scale;
  };

  __device__ explicit CodedRows(const LaneInPlane& lane) : bits_(lane.bits()) {
    const unsigned first_byte = static_cast<unsigned>(lane.channel) / lane_channels * bits_;
    row_halves_ = static_cast<unsigned>(lane.dim + 15) / 16 * bits_ + 1;
    start_ = reinterpret_cast<const uint16_t*>(lane.rows) + first_byte / 2;
    scale_index_ = row_halves_ - 1 - first_byte / 2;
    skipped_bits_ = first_byte % 2 * 8;
    levels_ = lane.levels->of(lesser(bits_, 4));
  }

  __device__ Stored load(unsigned row) const {
    const uint16_t* const own = start_ + uint64_t{row} * row_halves_;
    Stored stored;
    // Two halves are always within the row, as the scale follows the codes.
    for (int i = 0; i < MostBits / 2; ++i) stored.halves[i] = i < 2 || bits_ == 8 ? __ldg(own + i) : 0;
    stored.scale = __ldg(own + scale_index_);
    return stored;
  }

  __device__ Eight unpack(const Stored& stored) const {
    Eight vector;
    if constexpr (MostBits == 8) {
      if (bits_ == 8) {
        for (int c = 0; c < lane_channels; ++c) {
          const uint32_t code = stored.halves[c / 2] >> (c % 2 * 8) & 0xFF;
          vector[c] = (static_cast<float>(code) - ops::middle_of_eight_bits) * eight_bit_step;
        }
        return vector;
      }
    }
    uint32_t codes = (stored.halves[0] | stored.halves[1] << 16) >> skipped_bits_;
    for (float& channel : vector.channels) {
      channel = levels_[codes & ((1U << bits_) - 1)];
      codes >>= bits_;
    }
    return vector;
  }

  __device__ static float scale(const Stored& stored) { return widen(stored.scale, RowType::bfloat16); }

 private:
  int bits_;
  unsigned row_halves_;
  const uint16_t* start_;
  unsigned scale_index_;
  unsigned skipped_bits_;
  const float* levels_;
};

/// Rows of any format, more slowly.
class AnyRows {
 public:
  static constexpr int keys_in_flight = 1;
  using Stored = Eight;

  __device__ explicit AnyRows(const LaneInPlane& lane) : lane_(lane) {}

  __device__ Stored load(unsigned row) const {
    if (lane_.is_quantized()) return load_calibrated(row);
    return load_eight(lane_.rows, lane_.type(), int64_t{row} * lane_.dim + lane_.channel, lane_.dim - lane_.channel);
  }
  __device__ static Eight unpack(const Stored& stored) { return stored; }
  __device__ static float scale(const Stored& /*stored*/) { return 1; }

 private:
  __device__ Eight load_calibrated(unsigned row) const {
    const CodedRows<8> coded(lane_);
    const CodedRows<8>::Stored stored = coded.load(row);
    Eight vector = coded.unpack(stored);
    for (float& channel : vector.channels) channel *= CodedRows<8>::scale(stored);
    return vector;
  }

  LaneInPlane lane_;
};

}  // namespace kvpress::cuda
