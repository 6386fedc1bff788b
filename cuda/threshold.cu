// Eviction by threshold. It mostly concerns a few rows, so one block takes a head.
#include "common.cuh"

namespace kvpress::cuda {
namespace {

__global__ void list_masked(const float* scores, int64_t entries, float threshold, int32_t* indices, int64_t* counts,
                            int64_t* nan_found) {
  scores += blockIdx.x * entries;
  indices += blockIdx.x * entries;
  int64_t listed = 0;
  for (int64_t first = 0; first < entries; first += block_threads) {
    const int64_t index = first + threadIdx.x;
    const bool masked = index < entries && scores[index] < threshold;
    if (index < entries && isnan(scores[index])) *nan_found = 1;
    const Prefix<int> place = block_prefix(masked ? 1 : 0);
    if (masked) indices[listed + place.before] = static_cast<int32_t>(index);
    listed += place.total;
  }
  for (int64_t index = listed + threadIdx.x; index < entries; index += block_threads) indices[index] = -1;
  if (threadIdx.x == 0) counts[blockIdx.x] = listed;
}

/// Words only move down, so a round may overwrite its own sources, once they are read, but never a later round's.
template <class Word, class Gone>
__device__ void close_gaps(const Plane& plane, Rows tail, const Gone& gone, int count) {
  constexpr int in_flight = 4;
  const int64_t width = plane.row_bytes / static_cast<int64_t>(sizeof(Word));
  Word* const words = reinterpret_cast<Word*>(plane.rows) + tail.first * width;
  for (int64_t round = gone(0) * width; round < tail.count * width; round += int64_t{in_flight} * block_threads) {
    Word held[in_flight] = {};
    int64_t targets[in_flight];
    for (int i = 0; i < in_flight; ++i) {
      const int64_t word = round + int64_t{i} * block_threads + threadIdx.x;
      const int previous = last_at_most(count, word / width, gone);
      const bool moves = word >= 0 && word < tail.count * width && gone(previous) != word / width;
      targets[i] = moves ? word - (previous + 1) * width : -1;
      if (moves) held[i] = words[word];
    }
    __syncthreads();
    for (int i = 0; i < in_flight; ++i) {
      if (targets[i] >= 0) words[targets[i]] = held[i];
    }
  }
}

__global__ void __launch_bounds__(block_threads)
    evict_in_place(const __grid_constant__ Table<Rows> tails, const __grid_constant__ Table<Plane, 8> planes,
                   const int32_t* indices, int64_t width, const int64_t* counts) {
  const int64_t head = tails.first + blockIdx.x;
  const auto count = static_cast<int>(lesser(counts[head], width));
  if (count <= 0) return;
  const auto gone = [&](int index) { return indices[head * width + index]; };
  with_widest_word(planes.items[blockIdx.y], [&](auto word) {
    close_gaps<decltype(word)>(planes.items[blockIdx.y], tails.items[blockIdx.x], gone, count);
  });
}

/// A block takes one plane of one head.
__global__ void __launch_bounds__(block_threads) evict_first_of_tail(EvictionJob job) {
  const JudgedHead head = job.heads[blockIdx.x];
  const bool goes = job.scores[blockIdx.x] < head.threshold;
  if (blockIdx.y == 0 && threadIdx.x == 0) {
    const int64_t sequence = blockIdx.x / job.heads_of_each;
    const int64_t own = blockIdx.x % job.heads_of_each;
    int64_t* const outcome = job.outcomes + sequence * (1 + job.heads_of_each);
    outcome[1 + own] = goes ? 1 : 0;
    if (own == 0) {
      bool has_nan = false;
      for (int64_t h = 0; h < job.heads_of_each; ++h) has_nan = has_nan || isnan(job.scores[blockIdx.x + h]);
      outcome[0] = has_nan ? 1 : 0;
    }
  }
  if (!goes || static_cast<int>(blockIdx.y) >= head.planes) return;
  const Plane plane = job.planes[head.first_plane + blockIdx.y];
  with_widest_word(plane, [&](auto word) { close_gaps<decltype(word)>(plane, head.tail, [](int) { return 0; }, 1); });
}

__global__ void scatter_cells(float* const* cells, const float* values, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (index < count) *cells[index] = values[index];
}

/// Of `run`, this thread's share.
__device__ int count_above(Scores run, float bar) {
  int own = 0;
  for (int64_t index = threadIdx.x; index < run.count; index += block_threads) own += run.first[index] > bar ? 1 : 0;
  return own;
}

__global__ void count_higher_in_runs(const Scores* runs, const int64_t* ends, float* ranks) {
  const int64_t end = ends[blockIdx.x];
  const float last = runs[end - 1].first[runs[end - 1].count - 1];
  int own = 0;
  for (int64_t run = blockIdx.x == 0 ? 0 : ends[blockIdx.x - 1]; run < end; ++run) own += count_above(runs[run], last);
  const int total = block_prefix(own).total;
  if (threadIdx.x == 0) ranks[blockIdx.x] = isnan(last) ? last : static_cast<float>(total);
}

__global__ void count_higher(const float* scores, const __grid_constant__ Table<Rows> heads, float* ranks) {
  const Rows head = heads.items[blockIdx.x];
  const float last = scores[head.first + head.count - 1];
  const int total = block_prefix(count_above({scores + head.first, head.count}, last)).total;
  if (threadIdx.x == 0) ranks[heads.first + blockIdx.x] = isnan(last) ? last : static_cast<float>(total);
}

}  // namespace

void masked_key_indices(const float* scores, int64_t heads, int64_t entries, float threshold, int32_t* indices,
                        int64_t* counts, int64_t* nan_found, Stream stream) {
  launch("list_masked", list_masked, grid_of(heads), block_threads, stream, scores, entries, threshold, indices, counts,
         nan_found);
}

void evict_tail(std::span<const Plane> planes, std::span<const Rows> tails, const int32_t* indices, int64_t width,
                const int64_t* counts, Stream stream) {
  for_tables(tails, [&](const Table<Rows>& some_tails) {
    for_tables<8>(planes, [&](const Table<Plane, 8>& some_planes) {
      launch("evict_in_place", evict_in_place, grid_of(some_tails.count, some_planes.count), block_threads, stream,
             some_tails, some_planes, indices, width, counts);
    });
  });
}

void rank_of_last(const float* scores, std::span<const Rows> heads, float* ranks, Stream stream) {
  for_tables(heads, [&](const Table<Rows>& table) {
    launch("count_higher", count_higher, grid_of(table.count), block_threads, stream, scores, table, ranks);
  });
}

void write_cells(float* const* cells, const float* values, int64_t count, Stream stream) {
  launch("scatter_cells", scatter_cells, grid_of(ceil_div(count, block_threads)), block_threads, stream, cells, values,
         count);
}

void rank_of_last_in_runs(const Scores* runs, const int64_t* ends, int64_t heads, float* ranks, Stream stream) {
  launch("count_higher_in_runs", count_higher_in_runs, grid_of(heads), block_threads, stream, runs, ends, ranks);
}

void evict_judged(const EvictionJob& job, Stream stream) {
  launch("evict_first_of_tail", evict_first_of_tail, grid_of(job.sequences * job.heads_of_each, job.most_planes),
         block_threads, stream, job);
}

}  // namespace kvpress::cuda
