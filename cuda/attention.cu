// Attention over heads of unequal length, in any format, made for one token or a few.
//
// A table leads to the runs of keys that each token sees. The grid is fixed, and its blocks take equal shares of all
// runs' tiles. `Lanes` neighbouring lanes read a key, eight channels each, once for four queries. A block leaves a
// softmax state for each reader that it touches, and a second kernel merges a query's states in their order.
//
// Calibrated rows stay as they are: the query is turned into their space, and the weighted values are turned back.
#include "row_readers.cuh"

namespace kvpress::cuda {
namespace {

/// Before and after a run, each warp sees to one query.
constexpr int attention_warps = block_queries;
constexpr int attention_threads = attention_warps * warp_lanes;

struct Shape {
  int dim;
  int group;
  int heads;
  float scale;  ///< For powers of two.
  int64_t first_reader;

  __device__ int64_t state_floats() const { return dim + state_extra_floats; }

  __device__ int64_t start(const Vectors& vectors, int64_t reader, int64_t query) const {
    const int64_t among_all = first_reader + reader;
    return among_all / heads * vectors.token_stride + (among_all % heads * group + query) * vectors.head_stride;
  }
};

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

  __device__ void add(float score, const Eight& value, float value_scale) {
    const float weight = quick_exp2(score - peak);
    total += weight;
    for (int s = 0; s < block_queries; ++s) {
      const float factor = for_slot(s, weight * value_scale);
      for (int c = 0; c < lane_channels; ++c) sums[s][c] += factor * value[c];
    }
  }
};

/// The rows of a run that a block takes.
struct Share {
  int begin;
  int end;
};

/// What a lane reads of a run.
struct Reading {
  LaneInPlane keys;
  LaneInPlane values;
  const float* biases;
  Share share;
};

/// Where a block has got to among the runs of all readers.
struct Cursor {
  int reader;
  int run;  ///< The reader's open run comes after its sealed ones.
  int tile;
};

__device__ const Reader& reader_at(const AttentionTable* table, int index) {
  return items_of(table, table->readers)[index];
}

__device__ const Run& run_of(const Reader& reader, int index) {
  return index < reader.sealed_runs ? reader.sealed[index] : reader.open;
}

/// Of this block's share.
__device__ int first_tile_in(const AttentionTable* table) {
  return static_cast<int>(blockIdx.x) * table->tiles_per_block;
}
__device__ int end_tile_in(const AttentionTable* table) {
  return lesser(first_tile_in(table) + table->tiles_per_block, table->tiles);
}

__device__ Cursor first_cursor(const AttentionTable* table) {
  const int tile = first_tile_in(table);
  const int index = items_of(table, table->first_readers)[blockIdx.x];
  const Reader& reader = reader_at(table, index);
  const auto first_tile_of = [&](int run) { return reader.first_tile + run_of(reader, run).first_tile; };
  return {index, last_at_most(reader.sealed_runs + 1, tile, first_tile_of), tile};
}

/// For powers of two. Beyond the bounds, the change of base could overflow.
__device__ float bounded(float bias) { return log2_e * fminf(fmaxf(bias, -1e38F), 1e38F); }

/// The next keys are asked for as soon as the last are used, and so are the values. That overlaps loads with
/// arithmetic, without registers for a second set. Past the end they repeat the last row, which gets no weight.
template <class RowReader, int Lanes>
__device__ void add_share(Softmaxes<Lanes>& softmaxes, const Reading& reading) {
  constexpr int count = RowReader::keys_in_flight;
  constexpr int side_by_side = warp_lanes / Lanes;
  constexpr int stride = attention_warps * count * side_by_side;
  const RowReader keys(reading.keys);
  const RowReader values(reading.values);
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
      const float score = softmaxes.score(keys.unpack(key[k])) * RowReader::scale(key[k]) + bounded(bias[k]);
      scores[k] = first + own + k * side_by_side < share.end ? score : -INFINITY;
      highest = fmaxf(highest, scores[k]);
    }
    ask_for_keys(first + stride);
    softmaxes.raise_peak(highest);
#pragma unroll
    for (int k = 0; k < count; ++k) softmaxes.add(scores[k], values.unpack(value[k]), RowReader::scale(value[k]));
    ask_for_values(first + stride);
  }
}

/// A whole block takes one branch, so runs of all formats share a launch.
template <int Lanes>
__device__ void add_share_of_any_format(Softmaxes<Lanes>& softmaxes, const Reading& reading) {
  const LaneInPlane& keys = reading.keys;
  const LaneInPlane& values = reading.values;
  const bool are_coded = keys.is_quantized() && values.is_quantized();
  if (keys.has_words_of(RowType::bfloat16) && values.has_words_of(RowType::bfloat16)) {
    add_share<WordRows<RowType::bfloat16>>(softmaxes, reading);
  } else if (keys.has_words_of(RowType::float16) && values.has_words_of(RowType::float16)) {
    add_share<WordRows<RowType::float16>>(softmaxes, reading);
  } else if (are_coded && keys.bits() <= 4 && values.bits() <= 4) {
    add_share<CodedRows<4>>(softmaxes, reading);
  } else if (are_coded) {
    add_share<CodedRows<8>>(softmaxes, reading);
  } else {
    add_share<AnyRows>(softmaxes, reading);
  }
}

/// What this block takes of the cursor's run. Positions rise, so what a window hides lies at the front.
__device__ Share share_at(const AttentionTable* table, Cursor at) {
  const Reader& reader = reader_at(table, at.reader);
  const Run& run = run_of(reader, at.run);
  const int run_tile = reader.first_tile + run.first_tile;
  const Share share{(at.tile - run_tile) * tile_keys,
                    static_cast<int>(lesser<int64_t>(int64_t{end_tile_in(table) - run_tile} * tile_keys, run.length))};
  if (table->sliding_window <= 0) return share;
  const int64_t newest_hidden = int64_t{reader.open.positions[reader.open.length - 1]} - table->sliding_window;
  const auto position = [&](int index) { return run.positions[share.begin + index]; };
  if (position(0) > newest_hidden) return share;
  return {share.begin + 1 + last_at_most(share.end - share.begin, newest_hidden, position), share.end};
}

/// Makes a query fit calibrated keys, and returns what their centre adds to each of its scores.
template <int Lanes>
__device__ float turn_query(Eight& query, const uint16_t* calibration, int channel, int dim) {
  const Eight centre = calibration_row(calibration, ops::key_centre, channel, dim);
  const Eight balance = calibration_row(calibration, ops::key_balance, channel, dim);
  float offset = 0;
  for (int c = 0; c < lane_channels; ++c) {
    offset += query[c] * centre[c];
    if (channel + c < dim) query[c] /= balance[c];
  }
  hadamard(query, dim);
  return lane_sum<Lanes>(offset);
}

/// One lane's channels of one query's softmax.
struct State {
  Eight sums;
  float peak;
  float total;

  __device__ void add(const State& other) {
    const float highest = fmaxf(peak, other.peak);
    const float own_factor = quick_exp2(peak - highest);
    const float other_factor = quick_exp2(other.peak - highest);
    for (int c = 0; c < lane_channels; ++c) sums[c] = own_factor * sums[c] + other_factor * other.sums[c];
    total = own_factor * total + other_factor * other.total;
    peak = highest;
  }
};

__device__ void turn_values_back(State& state, const uint16_t* calibration, int channel, int dim) {
  hadamard(state.sums, dim);
  const Eight centre = calibration_row(calibration, ops::value_centre, channel, dim);
  for (int c = 0; c < lane_channels; ++c) state.sums[c] += state.total * centre[c];
}

/// What the threads of a block hand each other.
template <int Lanes>
struct alignas(16) Exchange {
  static constexpr int teams = attention_threads / Lanes;  ///< Of lanes that read a key together

  Eight queries[block_queries][Lanes];  ///< By slot
  Eight sums[teams][block_queries][Lanes];
  float peaks[teams][block_queries];
  float totals[teams][block_queries];
  // Each of these has one thread.
  float offsets[block_queries][Lanes];  ///< What the keys' centre adds to each of a query's scores
  State so_far[block_queries][Lanes];   ///< Over this block's runs of the current reader

  Cursor cursor;  ///< Kept here during the loop over keys, which has no register to spare
  Levels levels;

  __device__ void put(const Softmaxes<Lanes>& softmaxes) {
    const unsigned team = threadIdx.x / Lanes;
    const unsigned place = threadIdx.x % Lanes;
    for (unsigned s = 0; s < block_queries; ++s) sums[team][s ^ (place % block_queries)][place] = softmaxes.sums[s];
    if (place >= block_queries) return;
    peaks[team][place] = softmaxes.peak;
    totals[team][place] = softmaxes.total;
  }

  __device__ State merged(int query) const {
    State state{.sums = {}, .peak = no_score, .total = 0};
    for (int team = 0; team < teams; ++team) state.peak = fmaxf(state.peak, peaks[team][query]);
#pragma unroll 4
    for (int team = 0; team < teams; ++team) {
      const float factor = quick_exp2(peaks[team][query] - state.peak);
      state.total += factor * totals[team][query];
      for (int c = 0; c < lane_channels; ++c) state.sums[c] += factor * sums[team][query][threadIdx.x % Lanes][c];
    }
    return state;
  }
};

/// This thread's place before and after a run.
template <int Lanes>
struct Duty {
  int warp = static_cast<int>(threadIdx.x) / warp_lanes;
  int place = static_cast<int>(threadIdx.x) % Lanes;
  int channel = place * lane_channels;
  int query = static_cast<int>(blockIdx.y) * block_queries + warp;
  bool writes = threadIdx.x % warp_lanes < Lanes;  ///< The warp's other lanes compute the same.
};

// These two are not inlined, or all that they could keep from run to run would take registers from the loop over keys.

template <int Lanes>
__device__ KVPRESS_NOT_INLINED Reading begin_run(Exchange<Lanes>& exchange, const AttentionTable* table, Cursor at,
                                                 Shape shape, Vectors queries) {
  const Duty<Lanes> own;
  const Run& run = run_of(reader_at(table, at.reader), at.run);
  Eight query = load_eight(queries.data, queries.type, shape.start(queries, at.reader, own.query) + own.channel,
                           own.query < shape.group ? shape.dim - own.channel : 0);
  for (float& number : query.channels) number *= shape.scale;
  const float offset =
      run.calibration == nullptr ? 0 : turn_query<Lanes>(query, run.calibration, own.channel, shape.dim);
  if (own.writes) exchange.queries[own.warp ^ (own.place % block_queries)][own.place] = query;
  if (own.writes) exchange.offsets[own.warp][own.place] = offset;
  const Share share = share_at(table, at);
  note_scalar_pairs(int64_t{share.end - share.begin} * lesser(block_queries, shape.group - (own.query - own.warp)));
  // A lane beyond the row has a query of zeros, so it may read any channels.
  const int channel = own.channel < shape.dim ? own.channel : 0;
  return {{run.keys, run.key_type, shape.dim, channel, nullptr},
          {run.values, run.value_type, shape.dim, channel, nullptr},
          run.bias,
          share};
}

/// Adds a run's `state` to that of its reader, in this block.
template <int Lanes>
__device__ void store_state(Exchange<Lanes>& exchange, State state, const AttentionTable* table, const Shape& shape,
                            float* states) {
  const Duty<Lanes> own;
  const Cursor at = exchange.cursor;
  const int block = static_cast<int>(blockIdx.x);
  state.peak += exchange.offsets[own.warp][own.place];
  if (at.run > 0 && at.tile > first_tile_in(table)) state.add(exchange.so_far[own.warp][own.place]);
  exchange.so_far[own.warp][own.place] = state;

  const Reader& reader = reader_at(table, at.reader);
  const int64_t index = reader.first_state + (block - reader.first_tile / table->tiles_per_block);
  float* const stored = states + (index * shape.group + own.query) * shape.state_floats();
  store_eight(reinterpret_cast<std::byte*>(stored), RowType::float32, own.channel, shape.dim - own.channel, state.sums);
  if (own.place != 0) return;
  stored[shape.dim] = state.peak;
  stored[shape.dim + 1] = state.total;
}

/// Returns where the next run starts.
template <int Lanes>
__device__ KVPRESS_NOT_INLINED Cursor end_run(Exchange<Lanes>& exchange, const AttentionTable* table, Shape shape,
                                              float* states) {
  const Duty<Lanes> own;
  const Cursor at = exchange.cursor;
  const Reader& reader = reader_at(table, at.reader);
  const Run& run = run_of(reader, at.run);
  State state = exchange.merged(own.warp);
  if (run.calibration != nullptr) turn_values_back(state, run.calibration, own.channel, shape.dim);
  if (own.writes && own.query < shape.group) store_state(exchange, state, table, shape, states);
  const int next_tile = reader.first_tile + run.first_tile + static_cast<int>(ceil_div(run.length, tile_keys));
  return at.run < reader.sealed_runs ? Cursor{at.reader, at.run + 1, next_tile} : Cursor{at.reader + 1, 0, next_tile};
}

template <int Lanes>
__global__ void __launch_bounds__(attention_threads, resident_attention_blocks)
    attend_share(const AttentionTable* table, Shape shape, Vectors queries, const __grid_constant__ Levels levels,
                 float* states) {
  __shared__ Exchange<Lanes> exchange;
  if (first_tile_in(table) >= table->tiles) return;
  if (const unsigned row = threadIdx.x / most_narrow_levels; row < narrow_widths)
    exchange.levels.of_bits[row][threadIdx.x % most_narrow_levels] =
        levels.of_bits[row][threadIdx.x % most_narrow_levels];

  for (Cursor at = first_cursor(table); at.tile < end_tile_in(table);) {
    Reading reading = begin_run(exchange, table, at, shape, queries);
    reading.keys.levels = reading.values.levels = &exchange.levels;  // Here the compiler sees that they are shared.
    __syncthreads();
    if (threadIdx.x == 0) exchange.cursor = at;
    Softmaxes<Lanes> softmaxes;
    for (int s = 0; s < block_queries; ++s) softmaxes.queries[s] = exchange.queries[s][threadIdx.x % Lanes];
    add_share_of_any_format(softmaxes, reading);
    exchange.put(softmaxes);
    __syncthreads();
    at = end_run(exchange, table, shape, states);
  }
}

/// A block takes one query of one reader, and each of its warps a part of that query's states.
__global__ void __launch_bounds__(attention_threads)
    merge_shares(const AttentionTable* table, Shape shape, const float* states, Vectors output) {
  constexpr int per_lane = max_head_dim / warp_lanes;
  __shared__ float sums[attention_warps][max_head_dim];
  __shared__ float totals[attention_warps];
  const int reader = static_cast<int>(blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x) / warp_lanes;
  const int lane = static_cast<int>(threadIdx.x) % warp_lanes;
  const bool is_spare = reader >= table->reader_count;
  const int first = is_spare ? 0 : reader_at(table, reader).first_state;
  const int end = is_spare ? 0 : first + reader_at(table, reader).states;
  const auto state_at = [&](int64_t index) {
    return states + (index * shape.group + blockIdx.y) * shape.state_floats();
  };

  float peak = no_score;
  for (int index = first + lane; index < end; index += warp_lanes) peak = fmaxf(peak, state_at(index)[shape.dim]);
  peak = lane_max(peak);
  float own[per_lane] = {};
  float total = 0;
#pragma unroll 4
  for (int index = first + warp; index < end; index += attention_warps) {
    const float* const state = state_at(index);
    const float factor = quick_exp2(state[shape.dim] - peak);
    total += factor * state[shape.dim + 1];
    for (int i = 0; i < per_lane; ++i)
      own[i] += i * warp_lanes + lane < shape.dim ? factor * state[i * warp_lanes + lane] : 0;
  }
  for (int i = 0; i < per_lane; ++i) sums[warp][i * warp_lanes + lane] = own[i];
  if (lane == 0) totals[warp] = total;
  __syncthreads();

  const int64_t start = shape.start(output, reader, blockIdx.y);
  for (int channel = static_cast<int>(threadIdx.x); channel < shape.dim; channel += attention_threads) {
    float sum = 0;
    float all = 0;
    for (int other = 0; other < attention_warps; ++other) {
      sum += sums[other][channel];
      all += totals[other];
    }
    store_float(output.data, output.type, start + channel, is_spare ? 0 : sum / all);
  }
}

}  // namespace

void attention(const AttentionJob& job, Stream stream) {
  const Shape shape{.dim = static_cast<int>(job.dim),
                    .group = static_cast<int>(job.group),
                    .heads = static_cast<int>(job.heads),
                    .scale = job.scale * log2_e,
                    .first_reader = job.first_reader};
  const auto kernel = for_row_lanes(job.dim, [](auto lanes) { return attend_share<decltype(lanes)::value>; });
  launch("attend_share", kernel, grid_of(attention_blocks(job.group), ceil_div(job.group, block_queries)),
         attention_threads, stream, job.table, shape, job.queries, narrow_levels(), job.states);
  launch("merge_shares", merge_shares, grid_of(job.readers, job.group), attention_threads, stream, job.table, shape,
         job.states, job.output);
}

}  // namespace kvpress::cuda
