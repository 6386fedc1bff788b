// The attention that each key receives, without a matrix of scores in memory or a float32 copy of the keys.
//
// A block scores 64 tokens of one query head against 64 keys at a time. That is done twice: once along the keys, for
// each query's softmax denominator, and once along the tokens, to gather each key's weights. All sums have a fixed
// order.
#include <vector>

#include "floats.cuh"

namespace kvpress::cuda {
namespace {

constexpr int tile = 64;
constexpr int tile_channels = 32;
constexpr int side_threads = 16;            ///< A block is a square of threads.
constexpr int patch = tile / side_threads;  ///< A thread has this many tokens, and as many keys.
constexpr int blocks_per_multiprocessor = 8;
static_assert(side_threads * side_threads == block_threads);

struct Head : CacheHead {
  int64_t first_entry;  ///< In the output
  int64_t first_tile;
  int64_t first_share;
};

struct Shape {
  Vectors queries;
  RowFormat format;
  int64_t group;
  int64_t tokens;
  int64_t first_position;
  int64_t sliding_window;
  int64_t share;  ///< The keys of a block in the first pass: whole tiles.
  float scale;    ///< For powers of two.

  /// Whether any token from `first` to `last` sees any key at the positions from `oldest` to `newest`.
  __device__ bool sees(int64_t first, int64_t last, int64_t oldest, int64_t newest) const {
    return oldest <= first_position + last && (sliding_window == 0 || newest > first_position + first - sliding_window);
  }

  /// Of one query's Denominator, in an array that has them for each share or for each head.
  __device__ int64_t index(int64_t share_or_head, int64_t member, int64_t token) const {
    return (share_or_head * group + member) * tokens + token;
  }
};

/// Of a softmax: `total` times 2 to the `peak`.
struct Denominator {
  float peak = no_score;
  float total = 0;

  __device__ void add(const Denominator& other) {
    const float highest = fmaxf(peak, other.peak);
    total = total * exp2f(peak - highest) + other.total * exp2f(other.peak - highest);
    peak = highest;
  }
};

// Where a thread's patch lies in the tile. Neighbouring lanes have neighbouring keys.
__device__ int own_token(int i) { return static_cast<int>(threadIdx.x) / side_threads * patch + i; }
__device__ int own_key(int j) { return static_cast<int>(threadIdx.x) % side_threads + j * side_threads; }

/// Some channels of a tile's vectors. The spare quad spreads the rows over the banks of shared memory.
struct Staged {
  struct alignas(16) Quad {
    float channels[4];
  };
  Quad rows[tile][tile_channels / 4 + 1];

  /// Takes value(row, channel) for `count` rows and the channels from `first` up to `dim`, and 0 for the rest.
  template <class Value>
  __device__ void fill(int64_t count, int64_t first, int64_t dim, const Value& value) {
    const int channel = static_cast<int>(threadIdx.x) % tile_channels;
    for (int row = static_cast<int>(threadIdx.x) / tile_channels; row < tile; row += block_threads / tile_channels) {
      const bool exists = row < count && first + channel < dim;
      rows[row][channel / 4].channels[channel % 4] = exists ? value(row, first + channel) : 0;
    }
  }
};

__device__ void add_products(const Staged& queries, const Staged& keys, float (&scores)[patch][patch]) {
  for (int quad = 0; quad < tile_channels / 4; ++quad) {
    Staged::Quad own_keys[patch];
    for (int j = 0; j < patch; ++j) own_keys[j] = keys.rows[own_key(j)][quad];
    for (int i = 0; i < patch; ++i) {
      const Staged::Quad query = queries.rows[own_token(i)][quad];
      for (int j = 0; j < patch; ++j) {
        for (int c = 0; c < 4; ++c) scores[i][j] += query.channels[c] * own_keys[j].channels[c];
      }
    }
  }
}

/// Gives each thread its patch of a tile's scores, with −∞ where a token does not see a key. Returns false, for the
/// whole block, if none sees any. `scores` must start as 0.
__device__ bool score_tile(const Shape& shape, const Head& head, int64_t query_head, int64_t first_token,
                           int64_t first_key, float (&scores)[patch][patch]) {
  __shared__ Staged queries;
  __shared__ Staged keys;
  const int64_t token_count = lesser<int64_t>(tile, shape.tokens - first_token);
  const int64_t key_count = lesser<int64_t>(tile, head.length - first_key);
  const int32_t* const positions = head.positions + first_key;
  if (!shape.sees(first_token, first_token + token_count - 1, positions[0], positions[key_count - 1])) return false;

  const int64_t dim = shape.format.dim;
  const Vectors& from = shape.queries;
  for (int64_t first_channel = 0; first_channel < dim; first_channel += tile_channels) {
    queries.fill(token_count, first_channel, dim, [&](int row, int64_t channel) {
      const int64_t start = (first_token + row) * from.token_stride + query_head * from.head_stride;
      return shape.scale * load_float(from.data, from.type, start + channel);
    });
    keys.fill(key_count, first_channel, dim, [&](int row, int64_t channel) {
      return load_float(head.keys, shape.format.type, (first_key + row) * dim + channel);
    });
    __syncthreads();
    if (own_token(0) < token_count) add_products(queries, keys, scores);
    __syncthreads();  // The next round stages other channels.
  }

#pragma unroll
  for (int j = 0; j < patch; ++j) {
    const int64_t position = positions[lesser<int64_t>(own_key(j), key_count - 1)];
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      const int64_t token = first_token + own_token(i);
      const bool exists = own_token(i) < token_count && own_key(j) < key_count;
      if (!exists || !shape.sees(token, token, position, position)) scores[i][j] = -INFINITY;
    }
  }
  return true;
}

/// A block takes a tile of tokens and a share of the keys. blockIdx.y is the query head within its group.
__global__ void __launch_bounds__(block_threads)
    sum_share(const __grid_constant__ Table<Head> heads, const __grid_constant__ Shape shape, Denominator* by_share) {
  const int64_t token_tiles = ceil_div(shape.tokens, tile);
  const int64_t share = heads.items[0].first_share + blockIdx.x / token_tiles;
  const int64_t first_token = blockIdx.x % token_tiles * tile;
  const int index = last_at_most(heads.count, share, [&](int h) { return heads.items[h].first_share; });
  const Head head = heads.items[index];
  const int64_t begin = (share - head.first_share) * shape.share;

  Denominator own[patch];
  for (int64_t first_key = begin; first_key < lesser(head.length, begin + shape.share); first_key += tile) {
    float scores[patch][patch] = {};
    if (!score_tile(shape, head, (heads.first + index) * shape.group + blockIdx.y, first_token, first_key, scores))
      continue;
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      Denominator part;
      for (const float score : scores[i]) part.peak = fmaxf(part.peak, score);
      for (const float score : scores[i]) part.total += exp2f(score - part.peak);
      own[i].add(part);
    }
  }

#pragma unroll
  for (int i = 0; i < patch; ++i) {
    for (int distance = side_threads / 2; distance > 0; distance /= 2)
      own[i].add(
          {__shfl_xor_sync(all_lanes, own[i].peak, distance), __shfl_xor_sync(all_lanes, own[i].total, distance)});
    const int64_t token = first_token + own_token(i);
    if (own_key(0) == 0 && token < shape.tokens) by_share[shape.index(share, blockIdx.y, token)] = own[i];
  }
}

/// A thread takes one query of the head blockIdx.y.
__global__ void merge_denominators(const __grid_constant__ Table<Head> heads, const __grid_constant__ Shape shape,
                                   const Denominator* by_share, Denominator* by_head) {
  const int64_t query = int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (query >= shape.group * shape.tokens) return;
  const Head head = heads.items[blockIdx.y];
  Denominator all;
  for (int64_t share = 0; share < ceil_div(head.length, shape.share); ++share)
    all.add(by_share[shape.index(head.first_share + share, 0, 0) + query]);
  by_head[shape.index(heads.first + blockIdx.y, 0, 0) + query] = all;
}

/// NaN stays NaN.
__device__ float gathered(float so_far, float weight, bool peak) {
  if (!peak) return so_far + weight;
  return weight > so_far || isnan(weight) ? weight : so_far;
}

/// A block takes a tile of keys and all tokens. blockIdx.y is the query head within its group.
__global__ void __launch_bounds__(block_threads)
    gather_weights(const __grid_constant__ Table<Head> heads, const __grid_constant__ Shape shape,
                   const Denominator* by_head, bool peak, float* output, int64_t output_stride) {
  __shared__ float by_thread[side_threads][tile];
  const int64_t key_tile = heads.items[0].first_tile + blockIdx.x;
  const int index = last_at_most(heads.count, key_tile, [&](int h) { return heads.items[h].first_tile; });
  const Head head = heads.items[index];
  const int64_t first_key = (key_tile - head.first_tile) * tile;

  float own[patch] = {};
  for (int64_t first_token = 0; first_token < shape.tokens; first_token += tile) {
    float scores[patch][patch] = {};
    if (!score_tile(shape, head, (heads.first + index) * shape.group + blockIdx.y, first_token, first_key, scores))
      continue;
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      const int64_t token = lesser(first_token + own_token(i), shape.tokens - 1);
      const Denominator denominator = by_head[shape.index(heads.first + index, blockIdx.y, token)];
      const float inverse = 1 / denominator.total;
#pragma unroll
      for (int j = 0; j < patch; ++j) {
        if (scores[i][j] != -INFINITY)
          own[j] = gathered(own[j], exp2f(scores[i][j] - denominator.peak) * inverse, peak);
      }
    }
  }

#pragma unroll
  for (int j = 0; j < patch; ++j) by_thread[threadIdx.x / side_threads][own_key(j)] = own[j];
  __syncthreads();
  if (threadIdx.x >= tile || first_key + threadIdx.x >= head.length) return;
  float all = 0;
  for (const auto& row : by_thread) all = gathered(all, row[threadIdx.x], peak);
  output[blockIdx.y * output_stride + head.first_entry + first_key + threadIdx.x] = all;
}

struct Plan {
  Shape shape;
  std::vector<Head> heads;
  int64_t entries = 0;
  int64_t shares = 0;

  explicit Plan(const ReceivedJob& job) {
    int64_t tiles = 0;
    for (const CacheHead& head : job.heads) {
      heads.push_back({head, entries, tiles, 0});
      entries += head.length;
      tiles += ceil_div(head.length, tile);
    }
    const int64_t all_tiles = std::max<int64_t>(1, tiles * job.group * ceil_div(job.tokens, tile));
    shape = {.queries = job.queries,
             .format = job.format,
             .group = job.group,
             .tokens = job.tokens,
             .first_position = job.first_position,
             .sliding_window = job.sliding_window,
             .share = tile * ceil_div(all_tiles, int64_t{blocks_per_multiprocessor} * multiprocessors()),
             .scale = job.scale * log2_e};
    for (Head& head : heads) {
      head.first_share = shares;
      shares += ceil_div(head.length, shape.share);
    }
  }
};

}  // namespace

int64_t received_workspace_bytes(const ReceivedJob& job) {
  return (Plan(job).shares + std::ssize(job.heads)) * job.group * job.tokens * int64_t{sizeof(Denominator)};
}

void received_attention(const ReceivedJob& job, std::byte* workspace, Stream stream) {
  const Plan plan(job);
  auto* const by_share = reinterpret_cast<Denominator*>(workspace);
  Denominator* const by_head = by_share + plan.shares * job.group * job.tokens;
  for_tables(std::span<const Head>(plan.heads), [&](const Table<Head>& table) {
    const Head& first = table.items[0];
    const Head& last = table.items[table.count - 1];
    const int64_t shares = last.first_share + ceil_div(last.length, plan.shape.share) - first.first_share;
    const int64_t tiles = last.first_tile + ceil_div(last.length, tile) - first.first_tile;
    launch("sum_share", sum_share, grid_of(shares * ceil_div(job.tokens, tile), job.group), block_threads, stream,
           table, plan.shape, by_share);
    launch("merge_denominators", merge_denominators,
           grid_of(ceil_div(job.group * job.tokens, block_threads), table.count), block_threads, stream, table,
           plan.shape, by_share, by_head);
    launch("gather_weights", gather_weights, grid_of(tiles, job.group), block_threads, stream, table, plan.shape,
           by_head, job.peak, job.output, plan.entries);
  });
}

}  // namespace kvpress::cuda
