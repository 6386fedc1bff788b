// Attention over heads of unequal length, made for one token or a few.
//
// The keys that each token sees in each part of a head are cut into equal shares, one for each block. A lane holds 8
// channels of up to 8 queries, so a few neighbouring lanes read a key, in 16-byte loads, once for all of them. Each
// block leaves a softmax state for each query, and a second kernel merges a query's states, of all parts, in their
// order.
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

/// As many of each as a launch's arguments have room for.
constexpr int parts_per_launch = 56;
constexpr int heads_per_launch = 224;

/// The queries that read one head, and where their blocks start. Those go share by share, and within a share token by
/// token, so that neighbours find their keys in the cache.
struct Readers {
  int32_t first;  ///< The first token's row times the heads of a sequence, plus the head
  int32_t tokens;
  int32_t first_block;
};

struct Part : AttendedPart {
  const int32_t* query_positions;
  Readers readers;
  bool sealed;
};

/// The blocks of a head's parts follow each other, so their states merge like those of one part.
struct Head {
  Readers readers;
  int32_t shares;
};

struct Shape {
  int dim;
  int group;
  int key_lanes;  ///< The lanes that share a key: a power of two.
  bool aligned;   ///< Whether rows allow 16-byte loads.
  int heads_per_sequence;
  int64_t share;
  int64_t sliding_window;
  float scale;  ///< For powers of two.

  /// A state is the weighted values, the highest score, and the sum of the weights relative to that.
  __host__ __device__ int64_t state_floats() const { return dim + 2; }

  /// How many of `entries` their last can see at most. Positions rise, so a window holds no more than its length.
  __host__ __device__ int64_t within_reach(int64_t entries) const {
    return sliding_window > 0 ? lesser(entries, sliding_window) : entries;
  }

  int32_t shares(const AttendedPart& part) const {
    return static_cast<int32_t>(ceil_div(within_reach(part.length), share));
  }

  __device__ int64_t start(const Vectors& vectors, const Readers& readers, int64_t token, int64_t query) const {
    const int64_t head = readers.first % heads_per_sequence;
    return (readers.first / heads_per_sequence + token) * vectors.token_stride +
           (head * group + query) * vectors.head_stride;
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

  /// A bias of minus infinity hides a key.
  template <class Row, int Keys>
  __device__ void add(const Row (&keys)[Keys], const Row (&values)[Keys], const float (&bias)[Keys], int key_lanes) {
    float scores[Keys] = {};
    for (int k = 0; k < Keys; ++k) {
      for (int c = 0; c < lane_channels; ++c) scores[k] += query[c] * keys[k][c];
    }
    for (int distance = key_lanes / 2; distance > 0; distance /= 2) {
      for (float& score : scores) score += __shfl_xor_sync(all_lanes, score, distance);
    }
    float highest = peak;
    for (int k = 0; k < Keys; ++k) {
      scores[k] += bias[k];
      highest = fmaxf(highest, scores[k]);
    }
    raise_peak(highest);
    for (int k = 0; k < Keys; ++k) {
      const float weight = exp2f(scores[k] - peak);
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

/// For powers of two. Beyond the bounds, the change of base could overflow.
__device__ float bias_of(const Part& part, int64_t row) {
  return part.bias == nullptr ? 0 : log2_e * fminf(fmaxf(part.bias[row], -1e38F), 1e38F);
}

/// Adds one share of the entries that `token` sees in `part` to the first `query_count` softmaxes.
template <RowType Type, int Queries>
__device__ void add_share(Softmax (&softmax)[Queries], int query_count, const Part& part, int share, int token,
                          int channel, const Shape& shape) {
  constexpr int keys_in_flight = Queries == max_queries || Type == RowType::float32 ? 2 : 4;
  const int64_t entries = part.sealed ? part.length : part.length - part.readers.tokens + token + 1;
  const int64_t begin = entries - shape.within_reach(entries) + share * shape.share;
  const int64_t end = lesser(entries, begin + shape.share);
  const int64_t oldest = shape.sliding_window > 0 ? part.query_positions[token] - shape.sliding_window + 1 : 0;
  const int64_t keys_at_once = attention_threads / shape.key_lanes;
  for (int64_t first = begin; first < end; first += keys_in_flight * keys_at_once) {
    Channels<Type> keys[keys_in_flight];
    Channels<Type> values[keys_in_flight];
    float bias[keys_in_flight];
#pragma unroll
    for (int k = 0; k < keys_in_flight; ++k) {
      const int64_t row = first + k * keys_at_once + static_cast<int>(threadIdx.x) / shape.key_lanes;
      const bool visible = row < end && (oldest <= 0 || part.positions[row] >= oldest);
      bias[k] = visible ? bias_of(part, row) : -INFINITY;
      if (!visible || channel >= shape.dim) continue;
      keys[k].load(part.keys, row, channel, shape);
      values[k].load(part.values, row, channel, shape);
    }
#pragma unroll
    for (int q = 0; q < Queries; ++q) {
      if (q < query_count) softmax[q].add(keys, values, bias, shape.key_lanes);
    }
  }
}

template <int Queries>
__global__ void __launch_bounds__(attention_threads)
    attend_share(const __grid_constant__ Table<Part, parts_per_launch> parts, Shape shape, Vectors queries,
                 float* states) {
  constexpr int stride = max_head_dim + 2;
  __shared__ float warp_states[attention_warps][Queries][stride];

  const auto first_block = [&](int index) { return parts.items[index].readers.first_block; };
  const int64_t block = first_block(0) + blockIdx.x;
  const Part part = parts.items[last_at_most(parts.count, block, first_block)];
  const int share = static_cast<int>(block - part.readers.first_block) / part.readers.tokens;
  const int token = static_cast<int>(block - part.readers.first_block) % part.readers.tokens;
  const int first_query = static_cast<int>(blockIdx.y) * Queries;
  const int query_count = lesser(Queries, shape.group - first_query);
  const int channel = static_cast<int>(threadIdx.x) % shape.key_lanes * lane_channels;

  Softmax softmax[Queries];
#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    const int64_t start = shape.start(queries, part.readers, token, first_query + q) + channel;
    for (int c = 0; c < lane_channels; ++c) {
      if (q < query_count && channel + c < shape.dim)
        softmax[q].query[c] = shape.scale * load_float(queries.data, queries.type, start + c);
    }
  }

  // A whole block takes one branch, so parts of all types share a launch.
  if (part.type == RowType::bfloat16) {
    add_share<RowType::bfloat16>(softmax, query_count, part, share, token, channel, shape);
  } else if (part.type == RowType::float16) {
    add_share<RowType::float16>(softmax, query_count, part, share, token, channel, shape);
  } else {
    add_share<RowType::float32>(softmax, query_count, part, share, token, channel, shape);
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
__global__ void merge_shares(const __grid_constant__ Table<Head, heads_per_launch> heads, Shape shape,
                             const float* states, Vectors output) {
  const Head head = heads.items[blockIdx.y];
  const int token = static_cast<int>(blockIdx.x) / shape.group;
  const int query = static_cast<int>(blockIdx.x) % shape.group;
  if (token >= head.readers.tokens) return;
  const float* const own =
      states + (int64_t{head.readers.first_block} * shape.group + blockIdx.x) * shape.state_floats();
  const int64_t stride = shape.state_floats() * shape.group * head.readers.tokens;
  const int64_t start = shape.start(output, head.readers, token, query);
  for (int channel = static_cast<int>(threadIdx.x); channel < shape.dim; channel += attention_threads) {
    const Merged merged = merge_states(own, head.shares, stride, channel, shape.dim);
    store_float(output.data, output.type, start + channel, merged.sum / merged.total);
  }
}

Shape shape_of(const AttentionJob& job) {
  Shape shape{.dim = static_cast<int>(job.dim),
              .group = static_cast<int>(job.group),
              .key_lanes = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(ceil_div(job.dim, lane_channels)))),
              .aligned = job.dim % lane_channels == 0,
              .heads_per_sequence = static_cast<int>(job.heads_per_sequence),
              .sliding_window = job.sliding_window,
              .scale = job.scale * log2_e};
  int64_t keys = 0;
  for (const AttendedHead& head : job.heads) {
    for (const AttendedPart& part : head.parts) {
      keys += shape.within_reach(part.length) * head.tokens;
      if ((reinterpret_cast<uintptr_t>(part.keys) | reinterpret_cast<uintptr_t>(part.values)) % 16 != 0)
        shape.aligned = false;
    }
  }
  shape.share = least_share * ceil_div(keys, least_share * blocks_per_multiprocessor * multiprocessors());
  return shape;
}

struct Plan {
  std::vector<Part> parts;
  std::vector<Head> heads;
  int64_t most_tokens = 0;

  Plan(const AttentionJob& job, const Shape& shape) {
    int32_t blocks = 0;
    for (const AttendedHead& head : job.heads) {
      const AttendedPart& open = head.parts.back();
      const int32_t* const query_positions = open.positions + open.length - head.tokens;
      const int32_t first =
          head.first_token * shape.heads_per_sequence + static_cast<int32_t>(heads.size()) % shape.heads_per_sequence;
      heads.push_back({{first, head.tokens, blocks}, 0});
      for (const AttendedPart& part : head.parts) {
        parts.push_back({part, query_positions, {first, head.tokens, blocks}, &part != &open});
        heads.back().shares += shape.shares(part);
        blocks += shape.shares(part) * head.tokens;
      }
      most_tokens = std::max<int64_t>(most_tokens, head.tokens);
    }
  }
};

auto attend_share_for(int queries) {
  return queries == 1   ? attend_share<1>
         : queries == 2 ? attend_share<2>
         : queries == 4 ? attend_share<4>
                        : attend_share<max_queries>;
}

}  // namespace

int64_t attention_workspace_bytes(const AttentionJob& job) {
  const Shape shape = shape_of(job);
  int64_t blocks = 0;
  for (const AttendedHead& head : job.heads) {
    for (const AttendedPart& part : head.parts) blocks += int64_t{shape.shares(part)} * head.tokens;
  }
  return blocks * job.group * shape.state_floats() * static_cast<int64_t>(sizeof(float));
}

void attention(const AttentionJob& job, std::byte* workspace, Stream stream) {
  const Shape shape = shape_of(job);
  const Plan plan(job, shape);
  const int queries = std::min(max_queries, static_cast<int>(std::bit_ceil(static_cast<uint64_t>(job.group))));
  auto* const states = reinterpret_cast<float*>(workspace);
  for_tables<parts_per_launch>(std::span<const Part>(plan.parts), [&](const Table<Part, parts_per_launch>& table) {
    const Part& last = table.items[table.count - 1];
    const int32_t end = last.readers.first_block + shape.shares(last) * last.readers.tokens;
    launch("attend_share", attend_share_for(queries),
           grid_of(end - table.items[0].readers.first_block, ceil_div(job.group, queries)), attention_threads, stream,
           table, shape, job.queries, states);
  });
  for_tables<heads_per_launch>(std::span<const Head>(plan.heads), [&](const Table<Head, heads_per_launch>& table) {
    launch("merge_shares", merge_shares, grid_of(plan.most_tokens * job.group, table.count), attention_threads, stream,
           table, shape, states, job.output);
  });
}

}  // namespace kvpress::cuda
