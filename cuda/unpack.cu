// Runs of entries in any formats, as the plain 16-bit rows that fused attention reads.
#include "row_readers.cuh"

namespace kvpress::cuda {
namespace {

/// A bias takes this many 16-bit numbers, which then add up to all of its bits.
constexpr int bias_channels = 3;
/// What float16 holds. Far less decides any softmax.
constexpr float largest_bias = 65504;

__device__ Eight bias_in_channels(float bias, float factor, RowType type) {
  float rest = (isnan(bias) ? bias : fminf(fmaxf(bias, -largest_bias), largest_bias)) * factor;
  Eight pieces{};
  for (int c = 0; c < bias_channels; ++c) {
    pieces[c] = rounded(rest, type);
    rest -= pieces[c];
  }
  return pieces;
}

/// Reads a lane's channels of a run's keys or values as the vectors that they stand for, with zeros beyond the dim.
class PlainRows {
 public:
  __device__ PlainRows(const Run& run, bool are_keys, int channel, int dim)
      : rows_({are_keys ? run.keys : run.values, are_keys ? run.key_type : run.value_type, dim}, channel),
        is_calibrated_(run.calibration != nullptr),
        dim_(dim),
        count_(dim - channel) {
    if (!is_calibrated_) return;
    centre_ = calibration_row(run.calibration, are_keys ? ops::key_centre : ops::value_centre, channel, dim);
    const Eight balance = calibration_row(run.calibration, ops::key_balance, channel, dim);
    for (int c = 0; c < lane_channels; ++c) factors_[c] = are_keys ? 1 / balance[c] : 1;
  }

  /// The whole warp must call it.
  __device__ Eight load(int row) const {
    Eight vector = rows_.load(row);
    if (is_calibrated_) {
      hadamard(vector, dim_);
      for (int c = 0; c < lane_channels; ++c) vector[c] = vector[c] * factors_[c] + centre_[c];
    }
    for (int c = 0; c < lane_channels; ++c) vector[c] = c < count_ ? vector[c] : 0;
    return vector;
  }

 private:
  AnyRows rows_;
  bool is_calibrated_;
  int dim_;
  int count_;
  Eight centre_{};
  Eight factors_{};
};

/// A block takes a tile of one run: its keys if blockIdx.y is 0, and else its values.
template <int Lanes>
__global__ void __launch_bounds__(block_threads) unpack_tile(UnpackJob job) {
  const auto first_tile_of = [&](int index) { return job.runs[index].run.first_tile; };
  const PlacedRun& placed = job.runs[last_at_most(static_cast<int>(job.run_count), blockIdx.x, first_tile_of)];
  const Run& run = placed.run;
  const bool are_keys = blockIdx.y == 0;
  const Matrix target = are_keys ? job.keys : job.values;
  const int dim = static_cast<int>(job.dim);
  const int padded_dim = static_cast<int>(ceil_div(dim, lane_channels)) * lane_channels;
  const int thread = static_cast<int>(threadIdx.x);
  const int channel = thread % Lanes * lane_channels;
  const PlainRows rows(run, are_keys, channel, dim);

  const int begin = (static_cast<int>(blockIdx.x) - run.first_tile) * tile_keys;
  const int end = lesser(begin + tile_keys, run.length);
  constexpr int side_by_side = warp_lanes / Lanes;
  for (int first = begin + thread / warp_lanes * side_by_side; first < end; first += block_threads / Lanes) {
    const int row = first + thread % warp_lanes / Lanes;
    const Eight vector = rows.load(lesser(row, end - 1));
    if (row >= end || channel >= dim) continue;
    const int64_t start = (placed.first_target_row + row) * target.width;
    store_eight(target.data, target.type, start + channel, lane_channels, vector);
    if (channel != 0 || target.width == padded_dim) continue;
    const float bias = are_keys && run.bias != nullptr ? run.bias[row] : 0;
    store_eight(target.data, target.type, start + padded_dim, lane_channels,
                bias_in_channels(bias, job.bias_factor, target.type));
  }
}

}  // namespace

void unpack_runs(const UnpackJob& job, Stream stream) {
  const auto kernel = for_row_lanes(job.dim, [](auto lanes) { return unpack_tile<decltype(lanes)::value>; });
  launch("unpack_tile", kernel, grid_of(job.tiles, 2), block_threads, stream, job);
}

}  // namespace kvpress::cuda
