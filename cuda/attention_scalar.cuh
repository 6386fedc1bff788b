#pragma once

#include "attention_share.cuh"

// The loop over keys of any format. `Lanes` neighbouring lanes read a key, eight channels each, once for four queries.
namespace kvpress::cuda {

/// One lane's channels of four queries and their running softmaxes.
///
/// Slot s holds query s ^ (lane % 4). So an exchange between lanes both adds up partial scores and hands each query to
/// the lanes that have it in slot 0, which alone compute its weights.
template <int Lanes>
struct Softmaxes {
  Eight queries[block_queries];
  Eight sums[block_queries] = {};
  float peak = no_score;  ///< Of slot 0, like the total
  float total = 0;

  __device__ explicit Softmaxes(const QueryVectors<Lanes>& all) {
    for (unsigned s = 0; s < block_queries; ++s)
      queries[s] = all[s ^ (threadIdx.x % block_queries)][threadIdx.x % Lanes];
  }

  /// Of slot 0.
  __device__ float score(const Eight& key) const {
    float partial[block_queries];
    for (int s = 0; s < block_queries; ++s) {
      partial[s] = queries[s][0] * key[0];
      for (int c = 1; c < lane_channels; ++c) partial[s] += queries[s][c] * key[c];
    }
    partial[0] += __shfl_xor_sync(all_lanes, partial[2], 2);
    partial[1] += __shfl_xor_sync(all_lanes, partial[3], 2);
    float sum = partial[0] + __shfl_xor_sync(all_lanes, partial[1], 1);
    for (int distance = block_queries; distance < Lanes; distance *= 2)
      sum += __shfl_xor_sync(all_lanes, sum, distance);
    return sum;
  }

  /// From what each lane has for its slot 0.
  __device__ static float for_slot(int slot, float own) {
    return slot == 0 ? own : __shfl_xor_sync(all_lanes, own, slot);
  }

  __device__ void raise_peak(float highest) {
    if (!__any_sync(all_lanes, highest > peak)) return;
    const float carry = highest > peak ? quick_exp2(peak - highest) : 1;
    peak = fmaxf(peak, highest);
    total *= carry;
    for (int s = 0; s < block_queries; ++s) {
      const float factor = for_slot(s, carry);
      for (float& sum : sums[s].channels) sum *= factor;
    }
  }

  __device__ void add(float score, const Eight& value) {
    const float weight = quick_exp2(score - peak);
    total += weight;
    for (int s = 0; s < block_queries; ++s) {
      const float factor = for_slot(s, weight);
      for (int c = 0; c < lane_channels; ++c) sums[s][c] += factor * value[c];
    }
  }

  /// Joins the softmaxes of all the warp's lanes.
  __device__ void leave(WarpStates<Lanes>& states) {
    float highest = peak;
    for (int distance = Lanes; distance < warp_lanes; distance *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(all_lanes, highest, distance));
    raise_peak(highest);
    for (int distance = Lanes; distance < warp_lanes; distance *= 2) {
      total += __shfl_xor_sync(all_lanes, total, distance);
      for (Eight& slot : sums) {
        for (float& sum : slot.channels) sum += __shfl_xor_sync(all_lanes, sum, distance);
      }
    }
    const unsigned lane = threadIdx.x % warp_lanes;
    if (lane >= Lanes) return;
    for (unsigned s = 0; s < block_queries; ++s) states.sums[s ^ (lane % block_queries)][lane] = sums[s];
    if (lane >= block_queries) return;
    states.peaks[lane] = peak;
    states.totals[lane] = total;
  }
};

/// The next keys are asked for as soon as the last are used, and so are the values. That overlaps loads with
/// arithmetic, without registers for a second set. Past the end they repeat the last row, which gets no weight.
template <class RowReader, int Lanes>
__device__ void add_rows(Softmaxes<Lanes>& softmaxes, const Reading& reading) {
  constexpr int count = RowReader::keys_in_flight;
  constexpr int side_by_side = warp_lanes / Lanes;
  constexpr int stride = attention_warps * count * side_by_side;
  const int channel = static_cast<int>(threadIdx.x) % Lanes * lane_channels;
  const RowReader keys(reading.keys, channel);
  const RowReader values(reading.values, channel);
  const float* const biases = reading.biases;
  const Share share = reading.share;
  const int own = static_cast<int>(threadIdx.x) % warp_lanes / Lanes;
  const auto row = [&](int first, int k) { return lesser(first + own + k * side_by_side, share.end - 1); };

  typename RowReader::Stored key[count];
  typename RowReader::Stored value[count];
  float bias[count] = {};
  const auto ask_for_keys = [&](int first) {
    for (int k = 0; k < count; ++k) key[k] = keys.load(row(first, k));
    if (biases == nullptr) return;
    for (int k = 0; k < count; ++k) bias[k] = __ldg(biases + row(first, k));
  };
  const auto ask_for_values = [&](int first) {
    for (int k = 0; k < count; ++k) value[k] = values.load(row(first, k));
  };

  int first = share.begin + static_cast<int>(threadIdx.x) / warp_lanes * count * side_by_side;
  if (first >= share.end) return;
  ask_for_keys(first);
  ask_for_values(first);
#pragma unroll 1
  for (; first < share.end; first += stride) {
    float scores[count];
    float highest = no_score;
#pragma unroll
    for (int k = 0; k < count; ++k) {
      const float score = softmaxes.score(keys.unpack(key[k])) + bounded(bias[k]);
      scores[k] = first + own + k * side_by_side < share.end ? score : -INFINITY;
      highest = fmaxf(highest, scores[k]);
    }
    ask_for_keys(first + stride);
    softmaxes.raise_peak(highest);
#pragma unroll
    for (int k = 0; k < count; ++k) softmaxes.add(scores[k], values.unpack(value[k]));
    ask_for_values(first + stride);
  }
}

template <int Lanes>
__device__ void attend_without_tensor_cores(const QueryVectors<Lanes>& queries, const Reading& reading,
                                            WarpStates<Lanes>& states) {
  Softmaxes<Lanes> softmaxes(queries);
  if (reading.keys.has_words_of(RowType::bfloat16) && reading.values.has_words_of(RowType::bfloat16)) {
    add_rows<WordRows<RowType::bfloat16>>(softmaxes, reading);
  } else if (reading.keys.has_words_of(RowType::float16) && reading.values.has_words_of(RowType::float16)) {
    add_rows<WordRows<RowType::float16>>(softmaxes, reading);
  } else {
    add_rows<AnyRows>(softmaxes, reading);
  }
  softmaxes.leave(states);
}

}  // namespace kvpress::cuda
