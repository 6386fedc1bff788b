// What a decoder's layer does between its matrix products. Each rounds where its twin does.
#include "floats.cuh"

namespace kvpress::cuda {
namespace {

constexpr int head_warps = 4;
constexpr int block_channels = block_threads * lane_channels;

/// A block takes a row.
__global__ void __launch_bounds__(block_threads)
    norm_rows(Matrix input, const float* weight, float epsilon, Matrix output, bool accumulate) {
  const int64_t start = blockIdx.x * input.width;
  const int64_t own_first = int64_t{threadIdx.x} * lane_channels;
  float squares = 0;
  for (int64_t first = own_first; first < input.width; first += block_channels) {
    const Eight numbers = load_eight(input.data, input.type, start + first, input.width - first);
    for (const float number : numbers.channels) squares += number * number;
  }
  const float factor = 1 / sqrtf(block_prefix(squares).total / static_cast<float>(input.width) + epsilon);
  for (int64_t first = own_first; first < input.width; first += block_channels) {
    const int64_t count = input.width - first;
    Eight numbers = load_eight(input.data, input.type, start + first, count);
    const Eight weights = load_eight(reinterpret_cast<const std::byte*>(weight), RowType::float32, first, count);
    for (int c = 0; c < lane_channels; ++c) numbers[c] = numbers[c] * factor * weights[c];
    if (accumulate) {
      const Eight earlier = load_eight(output.data, output.type, start + first, count);
      for (int c = 0; c < lane_channels; ++c) numbers[c] = earlier[c] + rounded(numbers[c], output.type);
    }
    store_eight(output.data, output.type, start + first, count, numbers);
  }
}

__device__ float activated(float gate, bool silu) {
  constexpr float root_of_two_over_pi = 0.7978845608F;
  if (silu) return gate / (1 + expf(-gate));
  return gate / 2 * (1 + tanhf(root_of_two_over_pi * (gate + 0.044715F * gate * gate * gate)));
}

__global__ void __launch_bounds__(block_threads) gate_rows(Matrix both, bool silu, Matrix output) {
  const int64_t first = (int64_t{blockIdx.y} * block_threads + threadIdx.x) * lane_channels;
  const int64_t count = output.width - first;
  if (count <= 0) return;
  const Eight gates = load_eight(both.data, both.type, blockIdx.x * both.width + first, count);
  Eight numbers = load_eight(both.data, both.type, blockIdx.x * both.width + output.width + first, count);
  for (int c = 0; c < lane_channels; ++c) numbers[c] *= rounded(activated(gates[c], silu), output.type);
  store_eight(output.data, output.type, blockIdx.x * output.width + first, count, numbers);
}

/// One token's vector in one head, and the cache's row for it.
struct HeadVector {
  std::byte* data;
  RowType type;
  const float* norm;  ///< Or null
  std::byte* row;     ///< Or null
  RowType row_type;
};

__device__ HeadVector vector_of(const Vectors& all, int64_t head, const float* norm) {
  std::byte* const data = element_at(all.data, all.type, blockIdx.x * all.token_stride + head * all.head_stride);
  return {.data = data, .type = all.type, .norm = norm, .row = nullptr, .row_type = all.type};
}

/// A lane reads and writes only its own channels, so the work can be in place.
__device__ void norm_rotate_and_copy(const HeadVector& vector, int64_t pairs, const HeadsJob& job) {
  const int64_t lane = threadIdx.x % warp_lanes;
  const auto stored = [&](int64_t channel) { return load_float(vector.data, vector.type, channel); };
  float factor = 1;
  if (vector.norm != nullptr) {
    float squares = 0;
    for (int64_t channel = lane; channel < job.dim; channel += warp_lanes) squares += stored(channel) * stored(channel);
    factor = 1 / sqrtf(lane_sum(squares) / static_cast<float>(job.dim) + job.epsilon);
  }
  const auto normed = [&](int64_t channel) {
    if (vector.norm == nullptr) return stored(channel);
    return rounded(stored(channel) * factor * vector.norm[channel], vector.type);
  };
  const bool changes = vector.norm != nullptr || pairs > 0;
  const auto put = [&](int64_t channel, float number) {
    if (changes) store_float(vector.data, vector.type, channel, number);
    if (vector.row != nullptr) store_float(vector.row, vector.row_type, channel, rounded(number, vector.type));
  };
  for (int64_t pair = lane; pair < pairs; pair += warp_lanes) {
    const float cos = job.cos[blockIdx.x * pairs + pair];
    const float sin = job.sin[blockIdx.x * pairs + pair];
    const float first = normed(pair);
    const float second = normed(pair + pairs);
    put(pair, first * cos - second * sin);
    put(pair + pairs, second * cos + first * sin);
  }
  for (int64_t channel = 2 * pairs + lane; channel < job.dim; channel += warp_lanes) put(channel, normed(channel));
}

/// A warp takes one head of the token blockIdx.x: first the queries', then the keys', and then the values'.
__global__ void __launch_bounds__(head_warps* warp_lanes) norm_rotate_append(HeadsJob job) {
  const int64_t index = int64_t{blockIdx.y} * head_warps + threadIdx.x / warp_lanes;
  if (index < job.query_heads)
    return norm_rotate_and_copy(vector_of(job.queries, index, job.query_norm), job.pairs, job);
  const bool is_key = index < job.query_heads + job.heads;
  const int64_t head = index - job.query_heads - (is_key ? 0 : job.heads);
  if (head >= job.heads) return;

  const int64_t reader = blockIdx.x * job.heads + head;
  const bool appends = job.table != nullptr && reader < job.table->reader_count;
  if (!is_key && !appends) return;
  HeadVector vector = is_key ? vector_of(job.keys, head, job.key_norm) : vector_of(job.values, head, nullptr);
  if (appends) {
    const FreshRow& fresh = items_of(job.table, job.table->fresh_rows)[reader];
    vector.row = is_key ? fresh.key : fresh.value;
    vector.row_type = fresh.type;
    if (!is_key && threadIdx.x % warp_lanes == 0) {
      *fresh.position_cell = fresh.position;
      for (int cell = 0; cell < fresh.cells; ++cell)
        *items_of(job.table, job.table->cells)[fresh.first_cell + cell] = 0;
    }
  }
  norm_rotate_and_copy(vector, is_key ? job.pairs : 0, job);
}

}  // namespace

void rms_norm(const Matrix& input, const float* weight, float epsilon, const Matrix& output, bool accumulate,
              Stream stream) {
  launch("norm_rows", norm_rows, grid_of(input.rows), block_threads, stream, input, weight, epsilon, output,
         accumulate);
}

void gate(const Matrix& both, bool silu, const Matrix& output, Stream stream) {
  launch("gate_rows", gate_rows, grid_of(output.rows, ceil_div(output.width, block_channels)), block_threads, stream,
         both, silu, output);
}

void prepare_heads(const HeadsJob& job, Stream stream) {
  const int64_t heads = job.query_heads + job.heads + (job.table != nullptr ? job.heads : 0);
  launch("norm_rotate_append", norm_rotate_append, grid_of(job.tokens, ceil_div(heads, head_warps)),
         head_warps * warp_lanes, stream, job);
}

}  // namespace kvpress::cuda
