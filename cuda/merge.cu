// From the results of attention over some of the entries each, to that over all.
#include "floats.cuh"

namespace kvpress::cuda {
namespace {

/// A thread takes eight channels of one query, in the order of the output.
__global__ void __launch_bounds__(block_threads) merge_by_log_sums(MergeJob job, int words, int splits) {
  const int64_t thread = int64_t{blockIdx.x} * block_threads + threadIdx.x;
  const int64_t rows = job.output.rows;
  if (thread >= rows * words) return;
  const auto query = static_cast<unsigned>(thread / words);
  const int channel = static_cast<int>(thread - int64_t{query} * words) * lane_channels;
  const auto group = static_cast<unsigned>(job.group);
  const auto heads = static_cast<unsigned>(job.heads);
  const unsigned member = query % group;
  const unsigned head = query / group % heads;
  const unsigned readers = static_cast<unsigned>(rows) / group;
  const int64_t reader = head * (readers / heads) + query / group / heads;
  const int64_t row = reader * group + member;
  // A split without keys has arbitrary results.
  const auto has_keys = [&](int split) { return job.shared_lengths[split * job.heads + head] > 0; };

  const float own_log_sum = job.own_log_sums[int64_t{member} * readers + reader];
  float peak = own_log_sum;
  for (int split = 0; split < splits; ++split) {
    if (has_keys(split)) peak = fmaxf(peak, job.shared_log_sums[split * rows + row]);
  }
  Eight sums{};
  float total = 0;
  const auto add = [&](const Matrix& outputs, int64_t index, float log_sum) {
    const float weight = quick_exp2((log_sum - peak) * log2_e);
    Word16 word;
    read_only(element_at(outputs.data, outputs.type, index * outputs.width + channel), word.parts);
    const Eight output = widen(word, outputs.type);
    for (int c = 0; c < lane_channels; ++c) sums[c] += weight * output[c];
    total += weight;
  };
  add(job.own, row, own_log_sum);
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    if (has_keys(split)) add(job.shared, split * rows + row, job.shared_log_sums[split * rows + row]);
  }
  const float inverse = 1 / total;
  for (float& sum : sums.channels) sum *= inverse;
  store_eight(job.output.data, job.output.type, query * job.output.width + channel, job.output.width - channel, sums);
}

}  // namespace

void merge_partial_attention(const MergeJob& job, Stream stream) {
  const int64_t words = ceil_div(job.output.width, lane_channels);
  launch("merge_by_log_sums", merge_by_log_sums, grid_of(ceil_div(job.output.rows * words, block_threads)),
         block_threads, stream, job, static_cast<int>(words), static_cast<int>(job.shared.rows / job.output.rows));
}

}  // namespace kvpress::cuda
