// The attention that each key receives, without a matrix of scores in memory or a float32 copy of the keys.
//
// All scores are computed twice. First a block holds some queries and goes along the keys, for each query's softmax
// denominator. Then it holds some keys and goes along the tokens, to gather each key's weights. All sums have a fixed
// order.
#include <vector>

#include "tile_products.cuh"

namespace kvpress::cuda {
namespace {

constexpr int blocks_per_multiprocessor = 8;

struct Head : CacheHead {
  int64_t first_entry;  ///< In the output
  int64_t first_block;  ///< Of the second pass
  int64_t first_share;
};

/// The positions of some queries or keys.
struct Reach {
  int64_t oldest;
  int64_t newest;
};

struct Shape {
  Vectors queries;
  RowFormat format;
  int64_t group;
  int64_t tokens;
  int64_t first_position;
  int64_t window;  ///< A query sees the keys that are less than this far back.
  int64_t share;   ///< The keys of a block in the first pass: whole tiles.
  float scale;     ///< For powers of two.

  /// A head's queries count token by token.
  __host__ __device__ int64_t queries_of_a_head() const { return tokens * group; }

  __device__ const std::byte* query(int64_t head, int64_t token, int64_t member) const {
    return element_at(queries.data, queries.type,
                      token * queries.token_stride + (head * group + member) * queries.head_stride);
  }

  __device__ auto keys_from(const Head& head, int64_t first, int64_t most) const {
    const RowType type = format.type;
    const int64_t dim = format.dim;
    const std::byte* const start = element_at(head.keys, type, first * dim);
    return some_vectors(type, dim, lesser(most, head.length - first),
                        [=](int key) { return element_at(start, type, key * dim); });
  }

  __device__ bool sees_any(Reach asking, Reach keys) const {
    return keys.oldest <= asking.newest && asking.oldest - keys.newest < window;
  }
  __device__ bool sees_all(Reach asking, Reach keys) const {
    return keys.newest <= asking.oldest && asking.newest - keys.oldest < window;
  }
  /// A key that lies ahead wraps around to a distance beyond any window.
  __device__ bool sees(int64_t token, int32_t key_position) const {
    return static_cast<uint32_t>(first_position + token - key_position) < static_cast<uint32_t>(window);
  }
};

/// Of a softmax: `total` times 2 to the `peak`.
struct alignas(8) Denominator {
  float peak = no_score;
  float total = 0;

  __device__ void add(const Denominator& other) {
    const float highest = fmaxf(peak, other.peak);
    total = total * quick_exp2(peak - highest) + other.total * quick_exp2(other.peak - highest);
    peak = highest;
  }
};

/// A weight is `factor` times 2 to the score less the `peak`.
struct alignas(8) Normalizer {
  float peak;
  float factor;
};

/// Turns products into scores. They are −∞ beyond the tile's `columns`, and where sees(row, column) does not hold.
template <class Sees>
__device__ void scale_and_mask(Patch& scores, float scale, int columns, bool sees_all, const Sees& sees) {
#pragma unroll
  for (auto& row : scores) {
#pragma unroll
    // Rounded, so that the highest score less itself is 0, which a fused product would miss.
    for (float& score : row) score = __fmul_rn(score, scale);
  }
  if (sees_all && columns == tile_vectors) return;
#pragma unroll
  for (int j = 0; j < patch_columns; ++j) {
#pragma unroll
    for (int i = 0; i < patch_rows; ++i) {
      if (patch_column(j) >= columns || !sees(i, patch_column(j))) scores[i][j] = -INFINITY;
    }
  }
}

/// A block takes some queries of one head, and a share of its keys.
template <class Products>
__global__ void __launch_bounds__(product_threads, 2)
    sum_share(const __grid_constant__ Table<Head> heads, const __grid_constant__ Shape shape, Denominator* by_share) {
  const int64_t all_queries = shape.queries_of_a_head();
  const int64_t query_blocks = ceil_div(all_queries, held_vectors);
  const int64_t share = heads.items[0].first_share + blockIdx.x / query_blocks;
  const auto first_query = static_cast<int>(blockIdx.x % query_blocks * held_vectors);
  const int index = last_at_most(heads.count, share, [&](int h) { return heads.items[h].first_share; });
  const Head& head = heads.items[index];
  const auto group = static_cast<int>(shape.group);
  const auto queries = some_vectors(
      shape.queries.type, shape.format.dim, lesser<int64_t>(held_vectors, all_queries - first_query), [&](int row) {
        return shape.query(heads.first + index, (first_query + row) / group, (first_query + row) % group);
      });
  const Reach asking{shape.first_position + first_query / group,
                     shape.first_position + (first_query + queries.count - 1) / group};
  const Products products(queries);
  int own_tokens[patch_rows];
#pragma unroll
  for (int i = 0; i < patch_rows; ++i) own_tokens[i] = (first_query + patch_row(i)) / group;

  Denominator own[patch_rows];
  const auto begin = static_cast<int>((share - head.first_share) * shape.share);
  const auto end = static_cast<int>(lesser(head.length, begin + shape.share));
  for (int first_key = begin; first_key < end; first_key += tile_vectors) {
    const auto keys = shape.keys_from(head, first_key, tile_vectors);
    const int32_t* const positions = head.positions + first_key;
    const Reach reach{positions[0], positions[keys.count - 1]};
    if (reach.oldest > asking.newest) break;
    if (!shape.sees_any(asking, reach)) continue;
    Patch scores = {};
    products.multiply(queries, keys, scores);
    if constexpr (Products::are_scalar) note_scalar_pairs(int64_t{queries.count} * keys.count);
    if (first_row_of_warp() >= queries.count) continue;
    scale_and_mask(scores, shape.scale, keys.count, shape.sees_all(asking, reach),
                   [&](int i, int key) { return shape.sees(own_tokens[i], positions[key]); });
#pragma unroll
    for (int i = 0; i < patch_rows; ++i) {
      Denominator part;
#pragma unroll
      for (const float score : scores[i]) part.peak = fmaxf(part.peak, score);
#pragma unroll
      for (const float score : scores[i]) part.total += quick_exp2(score - part.peak);
      own[i].add(part);
    }
  }

#pragma unroll
  for (int i = 0; i < patch_rows; ++i) {
    for (int distance = row_lanes / 2; distance > 0; distance /= 2)
      own[i].add(
          {__shfl_xor_sync(all_lanes, own[i].peak, distance), __shfl_xor_sync(all_lanes, own[i].total, distance)});
    if (patch_column(0) == 0 && patch_row(i) < queries.count)
      by_share[share * all_queries + first_query + patch_row(i)] = own[i];
  }
}

/// A thread takes one query of the head blockIdx.y. `normalizers` is [heads, group, tokens].
__global__ void merge_denominators(const __grid_constant__ Table<Head> heads, const __grid_constant__ Shape shape,
                                   const Denominator* by_share, Normalizer* normalizers) {
  const int64_t query = int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (query >= shape.queries_of_a_head()) return;
  const Head head = heads.items[blockIdx.y];
  Denominator all;
  for (int64_t share = 0; share < ceil_div(head.length, shape.share); ++share)
    all.add(by_share[(head.first_share + share) * shape.queries_of_a_head() + query]);
  const int64_t query_head = (heads.first + blockIdx.y) * shape.group + query % shape.group;
  normalizers[query_head * shape.tokens + query / shape.group] = {all.peak, all.total == 0 ? 0 : 1 / all.total};
}

/// A block takes some keys and all tokens. blockIdx.y is the query head within its group.
template <class Products>
__global__ void __launch_bounds__(product_threads, 2)
    gather_weights(const __grid_constant__ Table<Head> heads, const __grid_constant__ Shape shape,
                   const Normalizer* normalizers, bool peak, float* output, int64_t output_stride) {
  const int64_t block = heads.items[0].first_block + blockIdx.x;
  const int index = last_at_most(heads.count, block, [&](int h) { return heads.items[h].first_block; });
  const Head& head = heads.items[index];
  const int64_t first_key = (block - head.first_block) * held_vectors;
  const auto keys = shape.keys_from(head, first_key, held_vectors);
  const Reach reach{head.positions[first_key], head.positions[first_key + keys.count - 1]};
  const Products products(keys);
  int32_t own_positions[patch_rows];
#pragma unroll
  for (int i = 0; i < patch_rows; ++i)
    own_positions[i] = head.positions[first_key + lesser(patch_row(i), keys.count - 1)];
  normalizers += ((heads.first + index) * shape.group + blockIdx.y) * shape.tokens;

  float sums[patch_rows] = {};
  float peaks[patch_rows] = {};
  for (int first_token = 0; first_token < shape.tokens; first_token += tile_vectors) {
    const auto queries =
        some_vectors(shape.queries.type, shape.format.dim, lesser<int64_t>(tile_vectors, shape.tokens - first_token),
                     [&](int token) { return shape.query(heads.first + index, first_token + token, blockIdx.y); });
    const Reach asking{shape.first_position + first_token, shape.first_position + first_token + queries.count - 1};
    if (!shape.sees_any(asking, reach)) continue;
    Patch scores = {};
    products.multiply(keys, queries, scores);
    scale_and_mask(scores, shape.scale, queries.count, shape.sees_all(asking, reach),
                   [&](int i, int token) { return shape.sees(first_token + token, own_positions[i]); });
#pragma unroll
    for (int j = 0; j < patch_columns; ++j) {
      const Normalizer normalizer = normalizers[first_token + lesser(patch_column(j), queries.count - 1)];
#pragma unroll
      for (int i = 0; i < patch_rows; ++i) {
        const float weight = quick_exp2(scores[i][j] - normalizer.peak) * normalizer.factor;
        sums[i] += weight;
        peaks[i] = fmaxf(peaks[i], weight);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < patch_rows; ++i) {
    const float sum = lane_sum<row_lanes>(sums[i]);
    const float highest = lane_max<row_lanes>(peaks[i]);
    // Only the sum keeps a NaN.
    if (patch_column(0) == 0 && patch_row(i) < keys.count)
      output[blockIdx.y * output_stride + head.first_entry + first_key + patch_row(i)] =
          peak && !isnan(sum) ? highest : sum;
  }
}

struct Plan {
  Shape shape;
  std::vector<Head> heads;
  int64_t entries = 0;
  int64_t shares = 0;

  explicit Plan(const ReceivedJob& job) {
    constexpr int64_t beyond_all_positions = int64_t{1} << 31;
    int64_t tiles = 0;
    int64_t blocks = 0;
    for (const CacheHead& head : job.heads) {
      heads.push_back({head, entries, blocks, 0});
      entries += head.length;
      tiles += ceil_div(head.length, tile_vectors);
      blocks += ceil_div(head.length, held_vectors);
    }
    const int64_t all_tiles = std::max<int64_t>(1, tiles * ceil_div(job.group * job.tokens, held_vectors));
    shape = {
        .queries = job.queries,
        .format = job.format,
        .group = job.group,
        .tokens = job.tokens,
        .first_position = job.first_position,
        .window = job.sliding_window > 0 ? std::min(job.sliding_window, beyond_all_positions) : beyond_all_positions,
        .share = tile_vectors * ceil_div(all_tiles, int64_t{blocks_per_multiprocessor} * multiprocessors()),
        .scale = job.scale * log2_e};
    for (Head& head : heads) {
      head.first_share = shares;
      shares += ceil_div(head.length, shape.share);
    }
  }
};

template <class Products>
void launch_passes(const ReceivedJob& job, std::byte* workspace, Stream stream) {
  const Plan plan(job);
  const int64_t queries = plan.shape.queries_of_a_head();
  auto* const by_share = reinterpret_cast<Denominator*>(workspace);
  auto* const normalizers = reinterpret_cast<Normalizer*>(by_share + plan.shares * queries);
  for_tables(std::span<const Head>(plan.heads), [&](const Table<Head>& table) {
    const Head& first = table.items[0];
    const Head& last = table.items[table.count - 1];
    const int64_t shares = last.first_share + ceil_div(last.length, plan.shape.share) - first.first_share;
    const int64_t blocks = last.first_block + ceil_div(last.length, held_vectors) - first.first_block;
    launch("sum_share", sum_share<Products>, grid_of(shares * ceil_div(queries, held_vectors)), product_threads, stream,
           table, plan.shape, by_share);
    launch("merge_denominators", merge_denominators, grid_of(ceil_div(queries, block_threads), table.count),
           block_threads, stream, table, plan.shape, by_share, normalizers);
    launch("gather_weights", gather_weights<Products>, grid_of(blocks, job.group), product_threads, stream, table,
           plan.shape, normalizers, job.peak, job.output, plan.entries);
  });
}

template <RowType Type>
void launch_on_tensor_cores(const ReceivedJob& job, std::byte* workspace, Stream stream) {
  if (job.format.dim <= 64) return launch_passes<TensorProducts<Type, 2>>(job, workspace, stream);
  if (job.format.dim <= 128) return launch_passes<TensorProducts<Type, 4>>(job, workspace, stream);
  launch_passes<TensorProducts<Type, 8>>(job, workspace, stream);
}

}  // namespace

int64_t received_workspace_bytes(const ReceivedJob& job) {
  return (Plan(job).shares * int64_t{sizeof(Denominator)} + std::ssize(job.heads) * int64_t{sizeof(Normalizer)}) *
         job.group * job.tokens;
}

void received_attention(const ReceivedJob& job, std::byte* workspace, Stream stream) {
  if (!job.on_tensor_cores) return launch_passes<ScalarProducts>(job, workspace, stream);
  if (job.format.type == RowType::bfloat16) return launch_on_tensor_cores<RowType::bfloat16>(job, workspace, stream);
  launch_on_tensor_cores<RowType::float16>(job, workspace, stream);
}

}  // namespace kvpress::cuda
