#pragma once

#include "attention_share.cuh"
#include "staged_rows.cuh"

// The loop over quantized keys, on tensor cores. A warp takes 16 keys at a time.
//
// Levels are exact in float16. A product has eight columns for the four queries, so a query or a weight travels as two
// float16 numbers that add up to 22 bits of it. A product does not depend on the order of the channels, so each lane
// takes neighbouring ones.
namespace kvpress::cuda {

__device__ inline bool is_coded(const Reading& reading) {
  return reading.keys.is_quantized() && reading.values.is_quantized();
}

/// A warp's tiles that are being copied or used.
template <int Lanes>
struct Stages {
  static constexpr int count = Lanes <= 8 ? 4 : warp_lanes / Lanes;

  Stage<Lanes * lane_channels + 2> keys[count];
  Stage<Lanes * lane_channels + 2> values[count];
  Stage<sizeof(float)> biases[count];
};

/// The nearest float16 number and what that leaves, as a pair.
__device__ inline uint32_t in_two_halves(float number) {
  const uint16_t nearest = float_to_half(number);
  return nearest | uint32_t{float_to_half(number - half_to_float(nearest))} << 16;
}

/// Brings numbers of up to 4 to the top of float16's range.
constexpr float half_headroom = 8192;

/// A block's queries as the right side of a product: column 2 × query has the nearest numbers, and the next the rest.
/// Lane 4 × column + quarter reads that quarter of the channels, four in a step.
template <int Lanes>
struct HalvedQueries {
  struct alignas(8) Four {
    uint32_t pairs[2];
  };

  Four of_steps[Lanes / 2][warp_lanes];
  float units[block_queries];
  float sums[block_queries];  ///< Of all channels

  /// The whole warp must call it, each lane with its channels of the query.
  __device__ void put(int query, const Eight& channels) {
    float largest = 1e-30F;
    float sum = 0;
    for (const float channel : channels.channels) {
      largest = fmaxf(largest, fabsf(channel));
      sum += channel;
    }
    sum = lane_sum<Lanes>(sum);
    const float unit = lane_max<Lanes>(largest) / half_headroom;
    const int lane = static_cast<int>(threadIdx.x) % warp_lanes;
    if (lane >= Lanes) return;
    if (lane == 0) units[query] = unit;
    if (lane == 0) sums[query] = sum;
    constexpr int quarter_lanes = Lanes / 4;
    const float inverse = 1 / unit;
    for (int c = 0; c < lane_channels; c += 2) {
      const uint32_t first = in_two_halves(channels[c] * inverse);
      const uint32_t second = in_two_halves(channels[c + 1] * inverse);
      Four* const nearest = &of_steps[lane % quarter_lanes * 2 + c / 4][8 * query + lane / quarter_lanes];
      nearest[0].pairs[c / 2 % 2] = choose_bytes(first, second, 0x5410);
      nearest[4].pairs[c / 2 % 2] = choose_bytes(first, second, 0x7632);
    }
  }
};

/// A warp's running softmaxes. Lane 4 × row + query has that query's scores of the keys `row` and `row` + 8, and its
/// sums of the row-th eighth of the channels.
template <int Dim>
class CodedSoftmaxes {
 public:
  static constexpr int steps = Dim / 16;
  using OwnKeys = float[2];

  __device__ static int own_key(int index) { return row() + 8 * index; }

  __device__ static void score(const HalvedQueries<Dim / lane_channels>& queries, const StagedTile& keys, int bits,
                               OwnKeys& scores) {
    const int rows[2] = {own_key(0), own_key(1)};
    uint32_t raised[2][steps_at_once];
    float products[2][4] = {};  // Two chains, as a product waits for the one that it adds to.
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const int index = step % steps_at_once;
      if (index == 0) keys.read_levels(bits, rows, query() * Dim / 4 + 4 * step, raised);
      const uint32_t levels[4] = {level_pair<0, 1>(raised[0][index]), level_pair<0, 1>(raised[1][index]),
                                  level_pair<2, 3>(raised[0][index]), level_pair<2, 3>(raised[1][index])};
      const auto four = queries.of_steps[step][threadIdx.x % warp_lanes];
      add_tensor_product<RowType::float16>(levels, four.pairs, products[step % 2]);
    }
    for (int k = 0; k < 2; ++k) {
      const int column = 2 * k;
      const float sum = products[0][column] + products[1][column] + (products[0][column + 1] + products[1][column + 1]);
      scores[k] = (sum * queries.units[query()] + level_fraction(bits) * queries.sums[query()]) * level_step(bits) *
                  scale_of(keys, k);
    }
  }

  /// Only the first `count` rows of the tile exist.
  __device__ void add(const OwnKeys& scores, const StagedTile& values, int bits, int count) {
    uint32_t weights[2];
    weigh(scores, values, count, weights);
    const int rows[4] = {2 * query(), 2 * query() + 1, 2 * query() + 8, 2 * query() + 9};
    uint32_t raised[4][steps_at_once / 2];
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const int index = step % steps_at_once;
      if (index == 0) values.read_levels(bits, rows, row() * Dim / 8 + 2 * step, raised);
      // Two channels of two keys each.
      const uint32_t first = choose_bytes(raised[0][index / 2], raised[1][index / 2], step % 2 == 0 ? 0x5410 : 0x7632);
      const uint32_t second = choose_bytes(raised[2][index / 2], raised[3][index / 2], step % 2 == 0 ? 0x5410 : 0x7632);
      const uint32_t levels[4] = {level_pair<0, 2>(first), level_pair<1, 3>(first), level_pair<0, 2>(second),
                                  level_pair<1, 3>(second)};
      add_tensor_product<RowType::float16>(levels, weights, sums_[step]);
    }
  }

  __device__ void leave(int value_bits, WarpStates<Dim / lane_channels>& states) {
    for (int distance = 4; distance < warp_lanes; distance *= 2) {
      total_ += __shfl_xor_sync(all_lanes, total_, distance);
      scaled_total_ += __shfl_xor_sync(all_lanes, scaled_total_, distance);
    }
    for (int c = 0; c < 2 * steps; ++c) {
      const int channel = row() * Dim / 8 + c;
      const float sum = (sums_[c / 2][c % 2 * 2] + sums_[c / 2][c % 2 * 2 + 1]) / half_headroom;
      states.sums[query()][channel / lane_channels][channel % lane_channels] =
          (sum + level_fraction(value_bits) * scaled_total_) * level_step(value_bits);
    }
    if (row() != 0) return;
    states.peaks[query()] = peak_;
    states.totals[query()] = total_;
  }

 private:
  /// The steps whose codes are read together. The widest heads have few registers left for them.
  static constexpr int steps_at_once = steps > 8 ? 4 : steps;

  __device__ static int row() { return static_cast<int>(threadIdx.x) % warp_lanes / 4; }
  __device__ static int query() { return static_cast<int>(threadIdx.x) % 4; }
  __device__ static float scale_of(const StagedTile& tile, int k) {
    return widen(tile.last<uint16_t>(own_key(k)), RowType::bfloat16);
  }

  /// What multiplies a value's levels is its weight times its scale, which must fit float16. So the scale's exponent
  /// counts as a part of the score when the peak is chosen.
  __device__ void weigh(const OwnKeys& scores, const StagedTile& values, int count, uint32_t (&weights)[2]) {
    OwnKeys scales;
    OwnKeys lifted;
    OwnKeys exponents;
    for (int k = 0; k < 2; ++k) {
      scales[k] = own_key(k) < count ? scale_of(values, k) : 0;
      exponents[k] = fmaxf(static_cast<float>(__float_as_uint(scales[k]) >> 23 & 0xFF) - 127, -60);
      lifted[k] = own_key(k) < count ? scores[k] + exponents[k] : -INFINITY;
    }
    raise_peak(fmaxf(lifted[0], lifted[1]));
    for (int k = 0; k < 2; ++k) {
      const float weight = quick_exp2(lifted[k] - peak_ - exponents[k]);
      total_ += weight;
      scaled_total_ += weight * scales[k];
      weights[k] = transposed(in_two_halves(weight * scales[k] * half_headroom));
    }
  }

  __device__ void raise_peak(float highest) {
    if (!__any_sync(all_lanes, highest > peak_)) return;
    for (int distance = 4; distance < warp_lanes; distance *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(all_lanes, highest, distance));
    const float carry = highest > peak_ ? quick_exp2(peak_ - highest) : 1;
    peak_ = fmaxf(peak_, highest);
    total_ *= carry;
    scaled_total_ *= carry;
    for (auto& four : sums_) {
      for (float& sum : four) sum *= carry;
    }
  }

  float sums_[steps][4] = {};
  float peak_ = no_score;
  float total_ = 0;
  float scaled_total_ = 0;  ///< Of the weights times their values' scales
};

/// `states` may lie where `stages` do. A stage is filled again as soon as it has been read.
template <int Lanes>
__device__ void attend_to_codes(const HalvedQueries<Lanes>& queries, const Reading& reading, Stages<Lanes>& stages,
                                WarpStates<Lanes>& states) {
  constexpr int stride = attention_warps * staged_rows;
  constexpr int ahead = Stages<Lanes>::count;
  const int begin = reading.share.begin + static_cast<int>(threadIdx.x) / warp_lanes * staged_rows;
  const RowsToStage keys(reading.keys.rows, reading.keys.row_bytes(), begin, reading.share.end);
  const RowsToStage values(reading.values.rows, reading.values.row_bytes(), begin, reading.share.end);
  const bool has_biases = reading.biases != nullptr;
  const RowsToStage biases(reading.biases, has_biases ? sizeof(float) : 0, begin, reading.share.end);
  const auto ask_for_keys = [&](int tile) {
    keys.start_copying(tile * stride, stages.keys[tile % ahead]);
    if (has_biases) biases.start_copying(tile * stride, stages.biases[tile % ahead]);
    group_copies();
  };
  const auto ask_for_values = [&](int tile) {
    values.start_copying(tile * stride, stages.values[tile % ahead]);
    group_copies();
  };
  const auto await_oldest = [] {
    await_copies<2 * ahead - 1>();
    __syncwarp();
  };

  for (int tile = 0; tile < ahead; ++tile) {
    ask_for_keys(tile);
    ask_for_values(tile);
  }
  using Softmaxes = CodedSoftmaxes<Lanes * lane_channels>;
  Softmaxes softmaxes;
#pragma unroll 1
  for (int tile = 0; tile * stride < keys.count(); ++tile) {
    const unsigned stage = static_cast<unsigned>(tile) % ahead;
    typename Softmaxes::OwnKeys scores;
    await_oldest();
    Softmaxes::score(queries, keys.tile_in(stages.keys[stage]), reading.keys.bits(), scores);
    for (int k = 0; k < 2 && has_biases; ++k)
      scores[k] += bounded(biases.tile_in(stages.biases[stage]).template last<float>(Softmaxes::own_key(k)));
    __syncwarp();
    ask_for_keys(tile + ahead);
    await_oldest();
    softmaxes.add(scores, values.tile_in(stages.values[stage]), reading.values.bits(), keys.count() - tile * stride);
    __syncwarp();
    ask_for_values(tile + ahead);
  }
  await_copies<0>();
  softmaxes.leave(reading.values.bits(), states);
}

}  // namespace kvpress::cuda
