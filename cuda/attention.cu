// Attention over heads of unequal length, in any format, made for one token or a few.
//
// A table leads to the runs of keys that each token sees. The grid is fixed, and its blocks take equal shares of all
// runs' tiles. A block leaves a softmax state for each reader that it touches, and a second kernel merges a query's
// states in their order.
//
// Calibrated rows stay as they are: the query is turned into their space, and the weighted values are turned back.
#include "attention_coded.cuh"
#include "attention_scalar.cuh"

namespace kvpress::cuda {
namespace {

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
  union Warp {
    Stages<Lanes> stages;  ///< Until its loop over keys ends
    WarpStates<Lanes> states;
  };

  union {
    QueryVectors<Lanes> plain;
    HalvedQueries<Lanes> halved;
  } queries;
  Warp warps[attention_warps];
  // Each of these has one thread.
  float offsets[block_queries][Lanes];  ///< What the keys' centre adds to each of a query's scores
  State so_far[block_queries][Lanes];   ///< Over this block's runs of the current reader

  Cursor cursor;  ///< Kept here during the loop over keys, which has no register to spare

  __device__ State merged(int query) const {
    State state{.sums = {}, .peak = no_score, .total = 0};
    for (const Warp& warp : warps)
      state.add({warp.states.sums[query][threadIdx.x % Lanes], warp.states.peaks[query], warp.states.totals[query]});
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
  if (own.writes) exchange.offsets[own.warp][own.place] = offset;
  const Reading reading{
      {run.keys, run.key_type, shape.dim}, {run.values, run.value_type, shape.dim}, run.bias, share_at(table, at)};
  if (is_coded(reading)) {
    exchange.queries.halved.put(own.warp, query);
  } else {
    if (own.writes) exchange.queries.plain[own.warp][own.place] = query;
    const int64_t own_queries = lesser(block_queries, shape.group - (own.query - own.warp));
    note_scalar_pairs(own_queries * (reading.share.end - reading.share.begin));
  }
  return reading;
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
    attend_share(const AttentionTable* table, Shape shape, Vectors queries, float* states) {
  __shared__ Exchange<Lanes> exchange;
  if (first_tile_in(table) >= table->tiles) return;
  for (Cursor at = first_cursor(table); at.tile < end_tile_in(table);) {
    const Reading reading = begin_run(exchange, table, at, shape, queries);
    __syncthreads();
    if (threadIdx.x == 0) exchange.cursor = at;
    auto& warp = exchange.warps[threadIdx.x / warp_lanes];
    // A whole block takes one branch, so runs of all formats share a launch.
    if (is_coded(reading)) {
      attend_to_codes(exchange.queries.halved, reading, warp.stages, warp.states);
    } else {
      attend_without_tensor_cores(exchange.queries.plain, reading, warp.states);
    }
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
         attention_threads, stream, job.table, shape, job.queries, job.states);
  launch("merge_shares", merge_shares, grid_of(job.readers, job.group), attention_threads, stream, job.table, shape,
         job.states, job.output);
}

}  // namespace kvpress::cuda
