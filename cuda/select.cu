// Segmented top-k by radix select, and the compaction of what it keeps.
//
// An entry's key is its score followed by a tie-breaker, so no two keys of a group are equal and "the k highest" is
// "those from some cut on". Each pass fixes one more digit of the cut: a histogram over all tiles, then one block for
// each group. The groups are first the heads, and then, for the shared entries, the whole layer. Last, tiles count
// their survivors, a scan places them, and each tile copies its own.
#include <bit>
#include <vector>

#include "common.cuh"

namespace kvpress::cuda {
namespace {

constexpr int per_thread = 4;
constexpr int tile_entries = per_thread * block_threads;
constexpr int digit_bits = 11;
constexpr int digits = 1 << digit_bits;

struct Head : SelectHead {
  int64_t first_entry;
  int64_t first_tile;
};

struct Key {
  uint32_t score;
  uint64_t tie;
};

struct Cut {
  Key key;         ///< The digits that are fixed so far, and zeros.
  int64_t wanted;  ///< How many of the keys that begin so are still to be chosen. 0 once the cut is final.

  __device__ bool admits(Key other) const {
    return other.score != key.score ? other.score > key.score : other.tie >= key.tie;
  }
};

/// A digit of the score or of the tie-breaker, and the bits above it.
struct Digit {
  bool of_tie;
  int shift;
  int bits;

  __device__ int of(Key key) const {
    return static_cast<int>((of_tie ? key.tie : key.score) >> shift & ((1 << bits) - 1));
  }
  __device__ bool same_above(Key a, Key b) const {
    const uint64_t difference = of_tie ? a.tie ^ b.tie : a.score ^ b.score;
    return (!of_tie || a.score == b.score) && difference >> (shift + bits) == 0;
  }
};

/// Everything that the kernels share.
struct State {
  int head_count;
  int64_t tile_count;
  const float* scores;
  const int32_t* positions;
  const bool* given_mask;
  int64_t shared;
  Head* heads;
  Cut* cuts;              ///< For each head, and then the shared one.
  unsigned* histograms;   ///< [heads, digits]; zero between passes.
  int64_t* tile_offsets;  ///< [tiles + 1]: each tile's survivors, and after the scan those before it.
};

/// One block's entries: up to tile_entries of one head.
struct Tile {
  int head_index;
  Head head;
  int64_t first;

  __device__ explicit Tile(const State& state)
      : head_index(last_at_most(state.head_count, blockIdx.x, [&](int h) { return state.heads[h].first_tile; })),
        head(state.heads[head_index]),
        first((blockIdx.x - head.first_tile) * tile_entries) {}

  /// The index in the head of this thread's i-th entry. It may lie beyond the end.
  __device__ int64_t entry(int i) const { return first + int64_t{threadIdx.x} * per_thread + i; }
  __device__ bool is_pinned(int64_t index) const { return index < head.first || index >= head.length - head.last; }

  __device__ Key own_key(const State& state, int64_t index) const {
    const float score = state.scores[head.first_entry + index];
    const uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
    return {isnan(score) ? 0xFFFFFFFF : bits >> 31 != 0 ? ~bits : bits | 0x80000000, static_cast<uint64_t>(index)};
  }

  __device__ Key shared_key(const State& state, int64_t index) const {
    const auto position = static_cast<uint64_t>(state.positions[head.offset + index]);
    return {own_key(state, index).score, position * state.head_count + head_index};
  }

  __device__ bool in_quota(const State& state, int64_t index) const {
    return is_pinned(index) || state.cuts[head_index].admits(own_key(state, index));
  }

  __device__ bool keeps(const State& state, int64_t index) const {
    if (index >= head.length) return false;
    if (state.given_mask != nullptr) return state.given_mask[head.first_entry + index];
    return in_quota(state, index) ||
           (state.shared > 0 && state.cuts[state.head_count].admits(shared_key(state, index)));
  }
};

__device__ Cut first_cut(int64_t wanted) { return {wanted > 0 ? Key{0, 0} : Key{0xFFFFFFFF, ~uint64_t{0}}, wanted}; }

__global__ void set_up(State state, const __grid_constant__ Table<Head> table, int64_t* nan_found) {
  const int64_t head = table.first + blockIdx.x;
  for (unsigned digit = threadIdx.x; digit < digits; digit += block_threads)
    state.histograms[head * digits + digit] = 0;
  if (threadIdx.x != 0) return;
  state.heads[head] = table.items[blockIdx.x];
  state.cuts[head] = first_cut(table.items[blockIdx.x].best);
  if (head != 0) return;
  state.cuts[state.head_count] = first_cut(state.shared);
  *nan_found = 0;
}

__global__ void count_digits(State state, Digit digit, bool across_heads) {
  __shared__ unsigned histogram[digits];
  const Tile tile(state);
  const Cut cut = state.cuts[across_heads ? state.head_count : tile.head_index];
  if (cut.wanted == 0) return;
  for (unsigned i = threadIdx.x; i < digits; i += block_threads) histogram[i] = 0;
  __syncthreads();
  for (int i = 0; i < per_thread; ++i) {
    const int64_t index = tile.entry(i);
    if (index >= tile.head.length || (across_heads ? tile.in_quota(state, index) : tile.is_pinned(index))) continue;
    const Key key = across_heads ? tile.shared_key(state, index) : tile.own_key(state, index);
    if (digit.same_above(key, cut.key)) atomicAdd(&histogram[digit.of(key)], 1U);
  }
  __syncthreads();
  unsigned* const total = state.histograms + int64_t{across_heads ? 0 : tile.head_index} * digits;
  for (unsigned i = threadIdx.x; i < digits; i += block_threads) {
    if (histogram[i] != 0) atomicAdd(&total[i], histogram[i]);
  }
}

__global__ void fix_digit(State state, Digit digit, bool across_heads) {
  constexpr int each = digits / block_threads;
  Cut* const place = &state.cuts[across_heads ? state.head_count : blockIdx.x];
  Cut cut = *place;
  if (cut.wanted == 0) return;
  unsigned* const histogram = state.histograms + int64_t{blockIdx.x} * digits;
  const int highest = digits - 1 - static_cast<int>(threadIdx.x) * each;
  int64_t own = 0;
  for (int i = 0; i < each; ++i) own += histogram[highest - i];
  // Its barriers also keep the write below from overtaking another thread's read of the cut.
  int64_t above = block_prefix(own).before;
  for (int i = 0; i < each; ++i) {
    const int64_t count = histogram[highest - i];
    histogram[highest - i] = 0;
    if (above < cut.wanted && cut.wanted <= above + count) {
      const uint64_t bits = static_cast<uint64_t>(highest - i) << digit.shift;
      const Key key{cut.key.score | static_cast<uint32_t>(digit.of_tie ? 0 : bits),
                    cut.key.tie | (digit.of_tie ? bits : 0)};
      *place = {key, cut.wanted == above + count ? 0 : cut.wanted - above};
    }
    above += count;
  }
}

__global__ void count_survivors(State state, bool* mask, int64_t* nan_found) {
  const Tile tile(state);
  int own = 0;
  for (int i = 0; i < per_thread && tile.entry(i) < tile.head.length; ++i) {
    const int64_t entry = tile.head.first_entry + tile.entry(i);
    const bool stays = tile.keeps(state, tile.entry(i));
    own += stays ? 1 : 0;
    if (mask != nullptr) mask[entry] = stays;
    if (state.scores != nullptr && isnan(state.scores[entry])) *nan_found = 1;
  }
  const int total = block_prefix(own).total;
  if (threadIdx.x == 0) state.tile_offsets[blockIdx.x] = total;
}

__global__ void place_tiles(State state, int64_t* counts) {
  int64_t placed = 0;
  for (int64_t first = 0; first <= state.tile_count; first += block_threads) {
    const int64_t tile = first + threadIdx.x;
    const Prefix<int64_t> prefix = block_prefix(tile < state.tile_count ? state.tile_offsets[tile] : 0);
    if (tile <= state.tile_count) state.tile_offsets[tile] = placed + prefix.before;
    placed += prefix.total;
  }
  __syncthreads();
  for (int64_t head = threadIdx.x; head < state.head_count; head += block_threads) {
    const int64_t first_tile = state.heads[head].first_tile;
    counts[head] = state.tile_offsets[first_tile + ceil_div(state.heads[head].length, tile_entries)] -
                   state.tile_offsets[first_tile];
  }
}

template <class Word>
__device__ void gather(const Plane& plane, int64_t source_row, const uint16_t* rows, int count, int64_t target_row) {
  constexpr int in_flight = 4;
  const int64_t width = plane.row_bytes / static_cast<int64_t>(sizeof(Word));
  const Word* const source = reinterpret_cast<const Word*>(plane.rows) + source_row * width;
  Word* const target = reinterpret_cast<Word*>(plane.compacted) + target_row * width;
  const int64_t words = count * width;
  for (int64_t first = threadIdx.x; first < words; first += int64_t{in_flight} * block_threads) {
    Word held[in_flight] = {};
    for (int i = 0; i < in_flight; ++i) {
      const int64_t word = first + int64_t{i} * block_threads;
      if (word < words) held[i] = source[rows[word / width] * width + word % width];
    }
    for (int i = 0; i < in_flight; ++i) {
      if (const int64_t word = first + int64_t{i} * block_threads; word < words) target[word] = held[i];
    }
  }
}

__global__ void __launch_bounds__(block_threads)
    copy_survivors(State state, const __grid_constant__ Table<Plane, 8> planes, int64_t slack) {
  __shared__ uint16_t rows[tile_entries];
  const Tile tile(state);
  unsigned marks = 0;
  for (int i = 0; i < per_thread; ++i) marks |= tile.keeps(state, tile.entry(i)) ? 1U << i : 0;
  Prefix<int> place = block_prefix(__popc(marks));
  for (int i = 0; i < per_thread; ++i) {
    if ((marks >> i & 1) != 0) rows[place.before++] = static_cast<uint16_t>(tile.entry(i) - tile.first);
  }
  __syncthreads();
  const uint16_t* const survivors = rows;
  const int64_t target_row = state.tile_offsets[blockIdx.x] + tile.head_index * slack;
  for (int p = 0; p < planes.count; ++p) {
    with_widest_word(planes.items[p], [&](auto word) {
      gather<decltype(word)>(planes.items[p], tile.head.offset + tile.first, survivors, place.total, target_row);
    });
  }
}

/// Where the workspace's parts begin, each on an 8-byte boundary.
struct Layout {
  int64_t tiles = 0;
  int64_t cuts;
  int64_t histograms;
  int64_t tile_offsets;
  int64_t bytes;

  explicit Layout(std::span<const SelectHead> heads) {
    for (const SelectHead& head : heads) tiles += ceil_div(head.length, tile_entries);
    cuts = static_cast<int64_t>(heads.size() * sizeof(Head));
    histograms = cuts + static_cast<int64_t>((heads.size() + 1) * sizeof(Cut));
    tile_offsets = histograms + static_cast<int64_t>(heads.size() * digits * sizeof(unsigned));
    bytes = tile_offsets + (tiles + 1) * static_cast<int64_t>(sizeof(int64_t));
  }
};

void find_cuts(const State& state, bool across_heads, int tie_bits, Stream stream) {
  for (const bool of_tie : {false, true}) {
    for (int above = of_tie ? tie_bits : 32; above > 0; above -= digit_bits) {
      const int bits = std::min(above, digit_bits);
      const Digit digit{of_tie, above - bits, bits};
      launch("count_digits", count_digits, grid_of(state.tile_count), block_threads, stream, state, digit,
             across_heads);
      launch("fix_digit", fix_digit, grid_of(across_heads ? 1 : state.head_count), block_threads, stream, state, digit,
             across_heads);
    }
  }
}

}  // namespace

int64_t select_workspace_bytes(std::span<const SelectHead> heads) { return Layout(heads).bytes; }

void select_and_compact(const SelectJob& job, std::byte* workspace, Stream stream) {
  const Layout layout(job.heads);
  const State state{static_cast<int>(job.heads.size()),
                    layout.tiles,
                    job.scores,
                    job.positions,
                    job.given_mask,
                    job.shared,
                    reinterpret_cast<Head*>(workspace),
                    reinterpret_cast<Cut*>(workspace + layout.cuts),
                    reinterpret_cast<unsigned*>(workspace + layout.histograms),
                    reinterpret_cast<int64_t*>(workspace + layout.tile_offsets)};
  std::vector<Head> heads;
  Head next{};
  uint64_t longest = 0;  // Of the heads that have something to choose.
  for (const SelectHead& head : job.heads) {
    heads.push_back({head, next.first_entry, next.first_tile});
    next.first_entry += head.length;
    next.first_tile += ceil_div(head.length, tile_entries);
    if (head.best > 0) longest = std::max<uint64_t>(longest, head.length);
  }
  for_tables(std::span<const Head>(heads), [&](const Table<Head>& table) {
    launch("set_up", set_up, grid_of(table.count), block_threads, stream, state, table, job.nan_found);
  });
  if (longest > 0) find_cuts(state, false, static_cast<int>(std::bit_width(longest)), stream);
  if (job.shared > 0) find_cuts(state, true, 31 + static_cast<int>(std::bit_width(heads.size())), stream);
  launch("count_survivors", count_survivors, grid_of(layout.tiles), block_threads, stream, state, job.mask,
         job.nan_found);
  launch("place_tiles", place_tiles, grid_of(1), block_threads, stream, state, job.counts);
  for_tables<8>(job.planes, [&](const Table<Plane, 8>& planes) {
    launch("copy_survivors", copy_survivors, grid_of(layout.tiles), block_threads, stream, state, planes, job.slack);
  });
}

}  // namespace kvpress::cuda
