// From a cache's exact rows to calibrated ones, with nothing in memory between the two.
#include "calibrated.cuh"
#include "codes.cuh"

namespace kvpress::cuda {
namespace {

constexpr int quantize_warps = block_threads / warp_lanes;

/// A block measures this many channels, and its threads take this many rows at once.
constexpr int measured_channels = 32;
constexpr int measured_rows = block_threads * lane_channels / measured_channels;

/// The mean of term(number, c) over a head's rows, for each channel c of this thread's eight.
template <class Term>
__device__ Eight mean_over_rows(const Matrix& vectors, Rows head, int64_t channel, const Term& term,
                                Eight (&sums)[block_threads]) {
  constexpr int across = measured_channels / lane_channels;
  Eight own{};
  for (int64_t row = head.first + threadIdx.x / across; row < head.first + head.count; row += measured_rows) {
    const Eight numbers =
        load_eight(vectors.data, vectors.type, row * vectors.width + channel, vectors.width - channel);
#pragma unroll
    for (int c = 0; c < lane_channels; ++c) own[c] += term(numbers[c], c);
  }
  sums[threadIdx.x] = own;
  __syncthreads();
  Eight mean{};
  for (unsigned other = threadIdx.x % across; other < block_threads; other += across) {
    for (int c = 0; c < lane_channels; ++c) mean[c] += sums[other][c];
  }
  for (float& sum : mean.channels) sum /= static_cast<float>(greater<int64_t>(head.count, 1));
  return mean;
}

__global__ void __launch_bounds__(block_threads)
    measure_channels(Matrix vectors, const __grid_constant__ Table<Rows> heads, float* moments) {
  __shared__ Eight sums[2][block_threads];
  const Rows head = heads.items[blockIdx.y];
  const int64_t channel = int64_t{blockIdx.x} * measured_channels + threadIdx.x * lane_channels % measured_channels;
  const Eight mean = mean_over_rows(vectors, head, channel, [](float number, int /*c*/) { return number; }, sums[0]);
  const auto square_off_centre = [&](float number, int c) {
    const float distance = number - rounded(mean[c], RowType::bfloat16);
    return distance * distance;
  };
  Eight spread = mean_over_rows(vectors, head, channel, square_off_centre, sums[1]);
  if (threadIdx.x >= measured_channels / lane_channels) return;
  for (float& variance : spread.channels) variance = sqrtf(variance);
  auto* const own = reinterpret_cast<std::byte*>(moments + (heads.first + blockIdx.y) * 2 * vectors.width);
  store_eight(own, RowType::float32, channel, vectors.width - channel, mean);
  store_eight(own, RowType::float32, vectors.width + channel, vectors.width - channel, spread);
}

constexpr int narrow_widths = 3;
constexpr int most_narrow_levels = 16;

/// The levels of codes with 2, 3 and 4 bits.
struct Levels {
  float of_bits[narrow_widths][most_narrow_levels];

  __device__ const float* of(int bits) const { return of_bits[bits - 2]; }
};

constexpr Levels narrow_levels() {
  Levels levels{};
  const auto fill = [&](int bits, const auto& steps) {
    for (size_t code = 0; code < steps.size(); ++code)
      levels.of_bits[bits - 2][code] = static_cast<float>(steps[code]) * ops::level_step(bits);
  };
  fill(2, ops::two_bit_levels);
  fill(3, ops::three_bit_levels);
  fill(4, ops::four_bit_levels);
  return levels;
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
    encode_rows(Matrix vectors, const __grid_constant__ Table<EncodedHead> heads,
                const __grid_constant__ Encoding encoding, std::byte* rows) {
  const EncodedHead head = heads.items[blockIdx.y];
  const int64_t index = int64_t{blockIdx.x} * quantize_warps + threadIdx.x / warp_lanes;
  if (index >= head.rows.count) return;
  const int64_t row = head.rows.first + index;
  const int dim = static_cast<int>(vectors.width);
  const int lane = static_cast<int>(threadIdx.x) % warp_lanes;
  const int channel = lane * lane_channels;
  Eight vector = as_stored(load_eight(vectors.data, vectors.type, row * dim + channel, dim - channel),
                           encoding.calibration + (heads.first + blockIdx.y) * ops::calibration_rows * dim,
                           encoding.are_keys, channel, dim);

  float peak = 0;
  for (const float number : vector.channels) peak = fmaxf(peak, fabsf(number));
  peak = lane_max(peak);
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

  std::byte* const stored = rows + (head.first_target_row + index) * encoding.row_bytes;
  const int code_bytes = encoding.row_bytes - 2;
  for (int i = 0; i < encoding.bits && lane * encoding.bits < code_bytes; ++i)
    stored[lane * encoding.bits + i] = static_cast<std::byte>(codes >> (8 * i));
  if (lane == 0) store_float(stored + code_bytes, RowType::bfloat16, 0, peak * (energy / (overlap > 0 ? overlap : 1)));
}

}  // namespace

void channel_moments(const Matrix& vectors, std::span<const Rows> heads, float* moments, Stream stream) {
  for_tables(heads, [&](const Table<Rows>& table) {
    launch("measure_channels", measure_channels, grid_of(ceil_div(vectors.width, measured_channels), table.count),
           block_threads, stream, vectors, table, moments);
  });
}

void encode_calibrated(const Matrix& vectors, std::span<const EncodedHead> heads, const uint16_t* calibration,
                       bool are_keys, RowFormat format, std::byte* rows, Stream stream) {
  const Encoding encoding{.calibration = calibration,
                          .are_keys = are_keys,
                          .bits = static_cast<int>(format.bits()),
                          .row_bytes = static_cast<int>(format.bytes()),
                          .levels = narrow_levels()};
  for_tables(heads, [&](const Table<EncodedHead>& table) {
    int64_t longest = 0;
    for (int h = 0; h < table.count; ++h) longest = std::max(longest, table.items[h].rows.count);
    launch("encode_rows", encode_rows, grid_of(ceil_div(longest, quantize_warps), table.count), block_threads, stream,
           vectors, table, encoding, rows);
  });
}

}  // namespace kvpress::cuda
