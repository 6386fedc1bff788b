// Attention over heads of unequal length, made for one token or a few.
//
// The keys that each token sees are cut into equal shares, one for each block. A lane holds 8 channels of up to 8
// queries, so a few neighbouring lanes read a key, in 16-byte loads, once for all of them. Each block leaves a softmax
// state for each query, and a second kernel merges a query's states in their order.
#include <bit>
#include <vector>

#include "common.cuh"

namespace kvpress::cuda {
namespace {

constexpr int attention_warps = 4;
constexpr int attention_threads = attention_warps * warp_lanes;
constexpr int lane_channels = 8;
constexpr int max_queries = 8;
constexpr int blocks_per_multiprocessor = 8;
constexpr int64_t least_share = 64;

/// Its blocks go share by share, and within a share token by token, so that neighbours find their keys in the cache.
struct Head : AttendedHead {
  int64_t first_block;
};

struct Shape {
  int dim;
  int group;
  int key_lanes;  ///< The lanes that share a key: a power of two.
  bool aligned;   ///< Whether rows allow 16-byte loads.
  int64_t heads_per_sequence;
  int64_t share;
  int64_t sliding_window;
  float scale;  ///< For powers of two.

  /// A state is the weighted values, the highest score, and the sum of the weights relative to that.
  __host__ __device__ int64_t state_floats() const { return dim + 2; }

  /// How many of `entries` their last can see at most. Positions rise, so a window holds no more than its length.
  __host__ __device__ int64_t within_reach(int64_t entries) const {
    return sliding_window > 0 ? lesser(entries, sliding_window) : entries;
  }

  __host__ __device__ int64_t shares(const CacheHead& head) const { return ceil_div(within_reach(head.length), share); }

  __device__ int64_t start(const Vectors& vectors, int64_t token, int64_t head, int64_t query) const {
    return token * vectors.token_stride + (head % heads_per_sequence * group + query) * vectors.head_stride;
  }
};

/// One lane's channels of one row, as stored.
template <RowType Type>
struct Channels {
  static constexpr int element_bytes = Type == RowType::float32 ? 4 : 2;
  static constexpr int words = lane_channels * element_bytes / 16;
  Word16 stored[words] = {};

  /// Channels beyond the row stay 0.
  __device__ void load(const std::byte* rows, int64_t row, int first, const Shape& shape) {
    const std::byte* const start = rows + (row * shape.dim + first) * element_bytes;
    if (shape.aligned) {
      for (int w = 0; w < words; ++w) stored[w] = reinterpret_cast<const Word16*>(start)[w];
      return;
    }
    for (int c = 0; c < lane_channels; ++c) {
      if (first + c >= shape.dim) continue;
      if constexpr (Type == RowType::float32) {
        stored[c / 4].parts[c % 4] = reinterpret_cast<const uint32_t*>(start)[c];
      } else {
        stored[0].parts[c / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(start)[c]} << (c % 2 * 16);
      }
    }
  }

  __device__ float operator[](int c) const {
    if constexpr (Type == RowType::float32) {
      return __uint_as_float(stored[c / 4].parts[c % 4]);
    } else {
      const uint32_t pair = stored[0].parts[c / 2];
      if constexpr (Type == RowType::bfloat16) return __uint_as_float(c % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
      return half_to_float(static_cast<uint16_t>(c % 2 == 0 ? pair : pair >> 16));
    }
  }
};

/// One lane's part of a query and of its running softmax.
struct Softmax {
  float query[lane_channels] = {};
  float sums[lane_channels] = {};
  float peak = no_score;
  float total = 0;

  __device__ void raise_peak(float wanted) {
    const float carry = exp2f(peak - wanted);
    peak = wanted;
    total *= carry;
    for (float& sum : sums) sum *= carry;
  }

  template <class Row, int Keys>
  __device__ void add(const Row (&keys)[Keys], const Row (&values)[Keys], const bool (&visible)[Keys], int key_lanes) {
    float scores[Keys] = {};
    for (int k = 0; k < Keys; ++k) {
      for (int c = 0; c < lane_channels; ++c) scores[k] += query[c] * keys[k][c];
    }
    for (int distance = key_lanes / 2; distance > 0; distance /= 2) {
      for (float& score : scores) score += __shfl_xor_sync(all_lanes, score, distance);
    }
    float highest = peak;
    for (int k = 0; k < Keys; ++k) highest = visible[k] ? fmaxf(highest, scores[k]) : highest;
    raise_peak(highest);
    for (int k = 0; k < Keys; ++k) {
      const float weight = visible[k] ? exp2f(scores[k] - peak) : 0;
      total += weight;
      for (int c = 0; c < lane_channels; ++c) sums[c] += weight * values[k][c];
    }
  }

  /// Afterwards every lane has the state of the whole warp.
  __device__ void merge_warp(int key_lanes) {
    for (int distance = key_lanes; distance < warp_lanes; distance *= 2) {
      raise_peak(fmaxf(peak, __shfl_xor_sync(all_lanes, peak, distance)));
      total += __shfl_xor_sync(all_lanes, total, distance);
      for (float& sum : sums) sum += __shfl_xor_sync(all_lanes, sum, distance);
    }
  }
};

struct Merged {
  float sum;
  float peak;
  float total;
};

/// One channel of `count` states that lie `stride` floats apart.
__device__ Merged merge_states(const float* states, int64_t count, int64_t stride, int channel, int dim) {
  Merged merged{0, no_score, 0};
  for (int64_t i = 0; i < count; ++i) merged.peak = fmaxf(merged.peak, states[i * stride + dim]);
  for (int64_t i = 0; i < count; ++i) {
    const float factor = exp2f(states[i * stride + dim] - merged.peak);
    merged.sum += factor * states[i * stride + channel];
    merged.total += factor * states[i * stride + dim + 1];
  }
  return merged;
}

template <RowType Type, int Queries>
__global__ void __launch_bounds__(attention_threads)
    attend_share(const __grid_constant__ Table<Head> heads, Shape shape, Vectors queries, float* states) {
  constexpr int keys_in_flight = Queries == max_queries || Type == RowType::float32 ? 2 : 4;
  constexpr int stride = max_head_dim + 2;
  __shared__ float warp_states[attention_warps][Queries][stride];

  const int64_t block = heads.items[0].first_block + blockIdx.x;
  const int index = last_at_most(heads.count, block, [&](int h) { return heads.items[h].first_block; });
  const Head head = heads.items[index];
  const int share = static_cast<int>(block - head.first_block) / head.tokens;
  const int token = static_cast<int>(block - head.first_block) % head.tokens;
  const int first_query = static_cast<int>(blockIdx.y) * Queries;
  const int query_count = lesser(Queries, shape.group - first_query);
  const int channel = static_cast<int>(threadIdx.x) % shape.key_lanes * lane_channels;

  Softmax softmax[Queries];
#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    const int64_t start =
        shape.start(queries, head.first_token + token, heads.first + index, first_query + q) + channel;
    for (int c = 0; c < lane_channels; ++c) {
      if (q < query_count && channel + c < shape.dim)
        softmax[q].query[c] = shape.scale * load_float(queries.data, queries.type, start + c);
    }
  }

  const int64_t entries = head.length - head.tokens + token + 1;  // Up to the token's own
  const int64_t begin = entries - shape.within_reach(entries) + share * shape.share;
  const int64_t end = lesser(entries, begin + shape.share);
  const int64_t oldest = shape.sliding_window > 0 ? head.positions[entries - 1] - shape.sliding_window + 1 : 0;
  const int64_t keys_at_once = attention_threads / shape.key_lanes;
  for (int64_t first = begin; first < end; first += keys_in_flight * keys_at_once) {
    Channels<Type> keys[keys_in_flight];
    Channels<Type> values[keys_in_flight];
    bool visible[keys_in_flight];
#pragma unroll
    for (int k = 0; k < keys_in_flight; ++k) {
      const int64_t row = first + k * keys_at_once + static_cast<int>(threadIdx.x) / shape.key_lanes;
      visible[k] = row < end && (oldest <= 0 || head.positions[row] >= oldest);
      if (!visible[k] || channel >= shape.dim) continue;
      keys[k].load(head.keys, row, channel, shape);
      values[k].load(head.values, row, channel, shape);
    }
#pragma unroll
    for (int q = 0; q < Queries; ++q) {
      if (q < query_count) softmax[q].add(keys, values, visible, shape.key_lanes);
    }
  }

#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    softmax[q].merge_warp(shape.key_lanes);
    if (static_cast<int>(threadIdx.x) % warp_lanes >= shape.key_lanes) continue;
    float* const state = warp_states[threadIdx.x / warp_lanes][q];
    for (int c = 0; c < lane_channels; ++c) {
      if (channel + c < shape.dim) state[channel + c] = softmax[q].sums[c];
    }
    if (channel != 0) continue;
    state[shape.dim] = softmax[q].peak;
    state[shape.dim + 1] = softmax[q].total;
  }
  __syncthreads();
  for (int item = static_cast<int>(threadIdx.x); item < query_count * shape.dim; item += attention_threads) {
    const int q = item / shape.dim;
    const int c = item % shape.dim;
    const Merged merged = merge_states(&warp_states[0][q][0], attention_warps, int64_t{Queries} * stride, c, shape.dim);
    float* const state = states + (block * shape.group + first_query + q) * shape.state_floats();
    state[c] = merged.sum;
    if (c != 0) continue;
    state[shape.dim] = merged.peak;
    state[shape.dim + 1] = merged.total;
  }
}

/// A block takes one query of the head blockIdx.y.
__global__ void merge_shares(const __grid_constant__ Table<Head> heads, Shape shape, const float* states,
                             Vectors output) {
  const Head head = heads.items[blockIdx.y];
  const int token = static_cast<int>(blockIdx.x) / shape.group;
  const int query = static_cast<int>(blockIdx.x) % shape.group;
  if (token >= head.tokens) return;
  const float* const own = states + (head.first_block * shape.group + blockIdx.x) * shape.state_floats();
  const int64_t stride = shape.state_floats() * shape.group * head.tokens;
  const int64_t start = shape.start(output, head.first_token + token, heads.first + blockIdx.y, query);
  for (int channel = static_cast<int>(threadIdx.x); channel < shape.dim; channel += attention_threads) {
    const Merged merged = merge_states(own, shape.shares(head), stride, channel, shape.dim);
    store_float(output.data, output.type, start + channel, merged.sum / merged.total);
  }
}

struct Plan {
  Shape shape;
  std::vector<Head> heads;
  int64_t blocks = 0;
  int64_t most_tokens = 0;

  explicit Plan(const AttentionJob& job)
      : shape{.dim = static_cast<int>(job.format.dim),
              .group = static_cast<int>(job.group),
              .key_lanes =
                  static_cast<int>(std::bit_ceil(static_cast<uint64_t>(ceil_div(job.format.dim, lane_channels)))),
              .aligned = job.format.dim % lane_channels == 0,
              .heads_per_sequence = job.heads_per_sequence,
              .sliding_window = job.sliding_window,
              .scale = job.scale * log2_e} {
    int64_t keys = 0;
    for (const AttendedHead& head : job.heads) {
      keys += shape.within_reach(head.length) * head.tokens;
      most_tokens = std::max<int64_t>(most_tokens, head.tokens);
      if ((reinterpret_cast<uintptr_t>(head.keys) | reinterpret_cast<uintptr_t>(head.values)) % 16 != 0)
        shape.aligned = false;
    }
    shape.share = least_share * ceil_div(keys, least_share * blocks_per_multiprocessor * multiprocessors());
    for (const AttendedHead& head : job.heads) {
      heads.push_back({head, blocks});
      blocks += shape.shares(head) * head.tokens;
    }
  }
};

template <RowType Type>
auto kernel_for(int queries) {
  return queries == 1   ? attend_share<Type, 1>
         : queries == 2 ? attend_share<Type, 2>
         : queries == 4 ? attend_share<Type, 4>
                        : attend_share<Type, max_queries>;
}

}  // namespace

int64_t attention_workspace_bytes(const AttentionJob& job) {
  const Plan plan(job);
  return plan.blocks * job.group * plan.shape.state_floats() * static_cast<int64_t>(sizeof(float));
}

void attention(const AttentionJob& job, std::byte* workspace, Stream stream) {
  const Plan plan(job);
  const int queries = std::min(max_queries, static_cast<int>(std::bit_ceil(static_cast<uint64_t>(job.group))));
  const auto kernel = job.format.type == RowType::float32    ? kernel_for<RowType::float32>(queries)
                      : job.format.type == RowType::bfloat16 ? kernel_for<RowType::bfloat16>(queries)
                                                             : kernel_for<RowType::float16>(queries);
  auto* const states = reinterpret_cast<float*>(workspace);
  for_tables(std::span<const Head>(plan.heads), [&](const Table<Head>& table) {
    const Head& last = table.items[table.count - 1];
    const int64_t blocks = last.first_block + plan.shape.shares(last) * last.tokens - table.items[0].first_block;
    launch("attend_share", kernel, grid_of(blocks, ceil_div(job.group, queries)), attention_threads, stream, table,
           plan.shape, job.queries, states);
    launch("merge_shares", merge_shares, grid_of(plan.most_tokens * job.group, table.count), attention_threads, stream,
           table, plan.shape, states, job.output);
  });
}

}  // namespace kvpress::cuda
