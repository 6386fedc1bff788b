// From a cache's exact rows to calibrated ones, with nothing in memory between the two.
#include "calibrated.cuh"

namespace kvpress::cuda {
namespace {

constexpr int quantize_warps = block_threads / warp_lanes;

/// The sum of the same lane's values over all warps, in their order.
__device__ float sum_over_warps(float own, float (&values)[quantize_warps][warp_lanes]) {
  values[threadIdx.x / warp_lanes][threadIdx.x % warp_lanes] = own;
  __syncthreads();
  float sum = 0;
  for (const auto& warp : values) sum += warp[threadIdx.x % warp_lanes];
  return sum;
}

/// A block takes 32 channels of one head, and its warps take the rows in turn.
__global__ void __launch_bounds__(block_threads)
    measure_channels(Matrix vectors, const __grid_constant__ Table<Rows> heads, float* moments) {
  __shared__ float sums[2][quantize_warps][warp_lanes];
  const Rows head = heads.items[blockIdx.y];
  const int64_t channel = int64_t{blockIdx.x} * warp_lanes + threadIdx.x % warp_lanes;
  const auto mean_of = [&](const auto& term, auto& shared) {
    float own = 0;
    for (int64_t row = threadIdx.x / warp_lanes; row < head.count && channel < vectors.width; row += quantize_warps)
      own += term(load_float(vectors.data, vectors.type, (head.first + row) * vectors.width + channel));
    return sum_over_warps(own, shared) / static_cast<float>(greater<int64_t>(head.count, 1));
  };
  const float mean = mean_of([](float number) { return number; }, sums[0]);
  const float centre = rounded(mean, RowType::bfloat16);
  const float variance = mean_of([&](float number) { return (number - centre) * (number - centre); }, sums[1]);
  if (threadIdx.x >= warp_lanes || channel >= vectors.width) return;
  float* const own = moments + (heads.first + blockIdx.y) * 2 * vectors.width + channel;
  own[0] = mean;
  own[vectors.width] = sqrtf(variance);
}

struct Encoding {
  const uint16_t* calibration;
  bool are_keys;
  int bits;
  int row_bytes;
  Levels levels;

  __device__ float level(int code) const {
    return bits == 8 ? (static_cast<float>(code) - ops::middle_of_eight_bits) * eight_bit_step : levels.of(bits)[code];
  }

  /// Of two levels that are equally near, the lower.
  __device__ int nearest_code(float number) const {
    if (bits == 8)
      return static_cast<int>(
          fminf(fmaxf(ceilf(number / eight_bit_step + (ops::middle_of_eight_bits - 0.5F)), 0), 255));
    int code = 0;
    for (int above = 1; above < 1 << bits; ++above) code += (level(above - 1) + level(above)) / 2 < number ? 1 : 0;
    return code;
  }
};

__device__ Eight as_stored(Eight vector, const uint16_t* calibration, bool is_key, int channel, int dim) {
  const Eight centre = calibration_row(calibration, is_key ? ops::key_centre : ops::value_centre, channel, dim);
  const Eight balance = calibration_row(calibration, ops::key_balance, channel, dim);
  for (int c = 0; c < lane_channels; ++c) vector[c] = (vector[c] - centre[c]) * (is_key ? balance[c] : 1);
  hadamard(vector, dim);
  return vector;
}

/// A warp takes a row, and does what ops::reference::encode_calibrated does.
__global__ void __launch_bounds__(block_threads)
    encode_rows(Matrix vectors, const __grid_constant__ Table<Rows> heads, const __grid_constant__ Encoding encoding,
                std::byte* rows) {
  const Rows head = heads.items[blockIdx.y];
  const int64_t row = head.first + int64_t{blockIdx.x} * quantize_warps + threadIdx.x / warp_lanes;
  if (row >= head.first + head.count) return;
  const int dim = static_cast<int>(vectors.width);
  const int lane = static_cast<int>(threadIdx.x) % warp_lanes;
  const int channel = lane * lane_channels;
  Eight vector = as_stored(load_eight(vectors.data, vectors.type, row * dim + channel, dim - channel),
                           encoding.calibration + (heads.first + blockIdx.y) * ops::calibration_rows * dim,
                           encoding.are_keys, channel, dim);

  float peak = 0;
  for (const float number : vector.channels) peak = fmaxf(peak, fabsf(number));
  peak = warp_max(peak);
  float energy = 0;
  for (float& number : vector.channels) {
    number /= peak > 0 ? peak : 1;
    energy += number * number;
  }
  energy = lane_sum(energy);
  const float gain = encoding.bits == 8 ? encoding.level(255) : sqrtf(static_cast<float>(dim) / fmaxf(energy, 1));

  uint64_t codes = 0;
  float overlap = 0;
#pragma unroll
  for (int c = 0; c < lane_channels; ++c) {
    if (channel + c >= dim) continue;
    const int code = encoding.nearest_code(vector[c] * gain);
    codes |= static_cast<uint64_t>(code) << (c * encoding.bits);
    overlap += vector[c] * encoding.level(code);
  }
  overlap = lane_sum(overlap);

  std::byte* const stored = rows + row * encoding.row_bytes;
  const int code_bytes = encoding.row_bytes - 2;
  for (int i = 0; i < encoding.bits && lane * encoding.bits < code_bytes; ++i)
    stored[lane * encoding.bits + i] = static_cast<std::byte>(codes >> (8 * i));
  if (lane == 0) store_float(stored + code_bytes, RowType::bfloat16, 0, peak * (energy / (overlap > 0 ? overlap : 1)));
}

}  // namespace

void channel_moments(const Matrix& vectors, std::span<const Rows> heads, float* moments, Stream stream) {
  for_tables(heads, [&](const Table<Rows>& table) {
    launch("measure_channels", measure_channels, grid_of(ceil_div(vectors.width, warp_lanes), table.count),
           block_threads, stream, vectors, table, moments);
  });
}

void encode_calibrated(const Matrix& vectors, std::span<const Rows> heads, const uint16_t* calibration, bool are_keys,
                       RowFormat format, std::byte* rows, Stream stream) {
  const Encoding encoding{.calibration = calibration,
                          .are_keys = are_keys,
                          .bits = static_cast<int>(format.bits()),
                          .row_bytes = static_cast<int>(format.bytes()),
                          .levels = narrow_levels()};
  for_tables(heads, [&](const Table<Rows>& table) {
    int64_t longest = 0;
    for (int h = 0; h < table.count; ++h) longest = std::max(longest, table.items[h].count);
    launch("encode_rows", encode_rows, grid_of(ceil_div(longest, quantize_warps), table.count), block_threads, stream,
           vectors, table, encoding, rows);
  });
}

}  // namespace kvpress::cuda
