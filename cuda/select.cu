// Segmented top-k by radix select, and the compaction of what it keeps.
//
// "The k highest" is "those from some cut on". Each pass is a histogram of one more digit over all tiles, and each
// block of the next launch works out from it where the cut lies. First each head finds its own cut among the scores,
// and a count of the ties settles which of those stay. The shared entries' ties go by position, so their keys have the
// tie-breaker as further digits. Last, a scan places the tiles' survivors, and each tile copies its own.
#include <bit>
#include <vector>

#include "common.cuh"

namespace kvpress::cuda {
namespace {

constexpr int per_thread = 4;
constexpr int tile_entries = per_thread * block_threads;
constexpr int digit_bits = 11;
constexpr int digits = 1 << digit_bits;
constexpr int score_passes = 3;
/// A tie-breaker is a position times the heads, plus the head.
constexpr int most_passes = score_passes + 6;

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
  int64_t wanted;  ///< How many of the keys that begin so are still to be chosen. 0 if all keys from `key` on are.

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
  __device__ Key set_in(Key key, int value) const {
    const uint64_t placed = static_cast<uint64_t>(value) << shift;
    return of_tie ? Key{key.score, key.tie | placed} : Key{key.score | static_cast<uint32_t>(placed), key.tie};
  }
};

/// What one pass leaves for the next, for one head or for the shared entries.
struct Round {
  Cut cut;  ///< Before the pass
  unsigned histogram[digits];
};

/// Everything that the kernels share.
struct State {
  int head_count;
  int64_t tile_count;
  const float* scores;
  const int32_t* positions;
  int64_t shared;
  Head* heads;
  Round* rounds;          ///< score_passes for each head, and then most_passes for the shared entries
  Cut* cuts;              ///< Each head's last
  int64_t* tile_ties;     ///< [tiles]: the entries whose score is their head's cut
  int64_t* tile_offsets;  ///< [tiles + 1]: each tile's survivors, and after the scan those before it.
  bool* mask;             ///< [entries]

  __device__ Round* rounds_of(int64_t group) const { return rounds + group * score_passes; }
};

/// A pass of the search, with the digit of the one before it. The pass after the last has no digit of its own.
struct Pass {
  int index;
  Digit digit;
  Digit previous;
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
  __device__ bool has(int i) const { return entry(i) < head.length; }
  __device__ bool competes(int i) const { return entry(i) >= head.first && entry(i) < head.length - head.last; }
  __device__ bool& mark(const State& state, int i) const { return state.mask[head.first_entry + entry(i)]; }
  __device__ float score(const State& state, int i) const { return state.scores[head.first_entry + entry(i)]; }
  __device__ Key own_key(const State& state, int i) const { return {rank_bits(score(state, i)), 0}; }

  __device__ Key shared_key(const State& state, int i) const {
    const auto position = static_cast<uint64_t>(state.positions[head.offset + entry(i)]);
    return {rank_bits(score(state, i)), position * state.head_count + head_index};
  }

  __device__ bool ties_with(const Cut& cut, const State& state, int i) const {
    return cut.wanted > 0 && competes(i) && own_key(state, i).score == cut.key.score;
  }
};

__device__ Cut first_cut(int64_t wanted) { return {wanted > 0 ? Key{0, 0} : Key{0xFFFFFFFF, ~uint64_t{0}}, wanted}; }

/// A block takes one round of a head. The first head's blocks also take the shared entries'.
__global__ void set_up(State state, const __grid_constant__ Table<Head> table, int64_t* nan_found) {
  const int64_t head = table.first + blockIdx.x;
  const auto clear = [](Round& round, int64_t wanted) {
    for (unsigned digit = threadIdx.x; digit < digits; digit += block_threads) round.histogram[digit] = 0;
    if (threadIdx.x == 0) round.cut = first_cut(wanted);
  };
  if (blockIdx.y < score_passes) clear(state.rounds_of(head)[blockIdx.y], table.items[blockIdx.x].best);
  if (head == 0) clear(state.rounds_of(state.head_count)[blockIdx.y], state.shared);
  if (blockIdx.y != 0 || threadIdx.x != 0) return;
  state.heads[head] = table.items[blockIdx.x];
  if (head == 0) *nan_found = 0;
}

/// The cut before `pass`, from the histogram of the pass before that. The whole block must call it, and only once.
__device__ Cut cut_before(const Pass& pass, const Round* rounds) {
  constexpr int each = digits / block_threads;
  __shared__ Cut narrowed;
  const Round& round = rounds[greater(pass.index - 1, 0)];
  const Cut cut = round.cut;
  if (pass.index == 0 || cut.wanted == 0) return cut;
  const int highest = digits - 1 - static_cast<int>(threadIdx.x) * each;
  unsigned counts[each];
  int64_t own = 0;
  for (int i = 0; i < each; ++i) {
    counts[i] = round.histogram[highest - i];
    own += counts[i];
  }
  int64_t above = block_prefix(own).before;
  for (int i = 0; i < each; above += counts[i++]) {
    if (above >= cut.wanted || above + counts[i] < cut.wanted) continue;
    narrowed = {pass.previous.set_in(cut.key, highest - i), cut.wanted == above + counts[i] ? 0 : cut.wanted - above};
  }
  __syncthreads();
  return narrowed;
}

__global__ void __launch_bounds__(block_threads) count_digits(State state, Pass pass, bool across_heads) {
  __shared__ unsigned histogram[digits];
  const Tile tile(state);
  Round* const rounds = state.rounds_of(across_heads ? state.head_count : tile.head_index);
  const Cut cut = cut_before(pass, rounds);
  const bool leads = across_heads ? blockIdx.x == 0 : tile.first == 0;
  if (pass.index > 0 && leads && threadIdx.x == 0) rounds[pass.index].cut = cut;
  if (cut.wanted == 0) return;

  for (unsigned i = threadIdx.x; i < digits; i += block_threads) histogram[i] = 0;
  __syncthreads();
  for (int i = 0; i < per_thread; ++i) {
    if (across_heads ? !tile.has(i) || tile.mark(state, i) : !tile.competes(i)) continue;
    const Key key = across_heads ? tile.shared_key(state, i) : tile.own_key(state, i);
    if (pass.digit.same_above(key, cut.key)) atomicAdd(&histogram[pass.digit.of(key)], 1U);
  }
  __syncthreads();
  for (unsigned i = threadIdx.x; i < digits; i += block_threads) {
    if (histogram[i] != 0) atomicAdd(&rounds[pass.index].histogram[i], histogram[i]);
  }
}

__global__ void __launch_bounds__(block_threads) count_ties(State state, Pass pass) {
  const Tile tile(state);
  const Cut cut = cut_before(pass, state.rounds_of(tile.head_index));
  if (tile.first == 0 && threadIdx.x == 0) state.cuts[tile.head_index] = cut;
  if (cut.wanted == 0) return;
  int own = 0;
  for (int i = 0; i < per_thread; ++i) own += tile.ties_with(cut, state, i) ? 1 : 0;
  const int total = block_prefix(own).total;
  if (threadIdx.x == 0) state.tile_ties[blockIdx.x] = total;
}

/// The ties in this thread's entries and in all later ones of its head. The whole block must call it.
__device__ int64_t ties_from_here(const State& state, const Tile& tile, const Cut& cut) {
  if (cut.wanted == 0 || state.tile_ties[blockIdx.x] == 0) return 0;
  const int64_t end_tile = tile.head.first_tile + ceil_div(tile.head.length, tile_entries);
  int64_t in_tiles = 0;
  for (int64_t other = blockIdx.x + threadIdx.x; other < end_tile; other += block_threads)
    in_tiles += state.tile_ties[other];
  int64_t own = 0;
  for (int i = 0; i < per_thread; ++i) own += tile.ties_with(cut, state, i) ? 1 : 0;
  const int64_t from_this_tile = block_prefix(in_tiles).total;
  return from_this_tile - block_prefix(own).before;
}

__device__ void note_survivors(const State& state, int own) {
  const int total = block_prefix(own).total;
  if (threadIdx.x == 0) state.tile_offsets[blockIdx.x] = total;
}

__global__ void __launch_bounds__(block_threads) mark_quotas(State state, int64_t* nan_found) {
  const Tile tile(state);
  const Cut cut = tile.head.best > 0 ? state.cuts[tile.head_index] : first_cut(0);
  int64_t ties = ties_from_here(state, tile, cut);
  int own = 0;
  for (int i = 0; i < per_thread && tile.has(i); ++i) {
    bool stays = !tile.competes(i) || cut.admits(tile.own_key(state, i));
    if (tile.ties_with(cut, state, i)) stays = ties-- <= cut.wanted;
    tile.mark(state, i) = stays;
    own += stays ? 1 : 0;
    if (isnan(tile.score(state, i))) *nan_found = 1;
  }
  note_survivors(state, own);
}

__global__ void __launch_bounds__(block_threads) mark_shared(State state, Pass pass) {
  const Tile tile(state);
  const Cut cut = cut_before(pass, state.rounds_of(state.head_count));
  int own = 0;
  for (int i = 0; i < per_thread && tile.has(i); ++i) {
    if (!tile.mark(state, i)) tile.mark(state, i) = cut.admits(tile.shared_key(state, i));
    own += tile.mark(state, i) ? 1 : 0;
  }
  note_survivors(state, own);
}

__global__ void __launch_bounds__(block_threads) count_marked(State state) {
  const Tile tile(state);
  int own = 0;
  for (int i = 0; i < per_thread && tile.has(i); ++i) own += tile.mark(state, i) ? 1 : 0;
  note_survivors(state, own);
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

/// A thread keeps to its column of words, so the loop has no division.
template <class Word>
__device__ void gather(const Plane& plane, int64_t source_row, const uint16_t* rows, int count, int64_t target_row) {
  constexpr int in_flight = 4;
  const int64_t width = plane.row_bytes / static_cast<int64_t>(sizeof(Word));
  const int columns = static_cast<int>(lesser<int64_t>(greater<int64_t>(width, 1), block_threads));
  const int rows_at_once = block_threads / columns;
  const int own_row = static_cast<int>(threadIdx.x) / columns;
  if (own_row >= rows_at_once) return;
  for (int64_t column = threadIdx.x % columns; column < width; column += columns) {
    const Word* const source = reinterpret_cast<const Word*>(plane.rows) + source_row * width + column;
    Word* const target = reinterpret_cast<Word*>(plane.compacted) + target_row * width + column;
#pragma unroll 1
    for (int first = own_row; first < count; first += in_flight * rows_at_once) {
      Word held[in_flight];
      for (int i = 0; i < in_flight; ++i) held[i] = source[rows[lesser(first + i * rows_at_once, count - 1)] * width];
      for (int i = 0; i < in_flight; ++i) {
        if (const int row = first + i * rows_at_once; row < count) target[row * width] = held[i];
      }
    }
  }
}

/// A block takes one plane of one tile.
__global__ void __launch_bounds__(block_threads)
    copy_survivors(State state, const __grid_constant__ Table<Plane, 8> planes, int64_t slack) {
  __shared__ uint16_t rows[tile_entries];
  const Tile tile(state);
  unsigned marks = 0;
  for (int i = 0; i < per_thread; ++i) marks |= tile.has(i) && tile.mark(state, i) ? 1U << i : 0;
  Prefix<int> place = block_prefix(__popc(marks));
  for (int i = 0; i < per_thread; ++i) {
    if ((marks >> i & 1) != 0) rows[place.before++] = static_cast<uint16_t>(tile.entry(i) - tile.first);
  }
  __syncthreads();
  const uint16_t* const survivors = rows;
  const int64_t target_row = state.tile_offsets[blockIdx.x] + tile.head_index * slack;
  const Plane plane = planes.items[blockIdx.y];
  with_widest_word(plane, [&](auto word) {
    gather<decltype(word)>(plane, tile.head.offset + tile.first, survivors, place.total, target_row);
  });
}

/// Where the workspace's parts begin, each on an 8-byte boundary.
struct Layout {
  int64_t tiles = 0;
  int64_t rounds;
  int64_t cuts;
  int64_t tile_ties;
  int64_t tile_offsets;
  int64_t mask;
  int64_t bytes;

  explicit Layout(std::span<const SelectHead> heads) {
    int64_t entries = 0;
    for (const SelectHead& head : heads) {
      tiles += ceil_div(head.length, tile_entries);
      entries += head.length;
    }
    rounds = static_cast<int64_t>(heads.size() * sizeof(Head));
    cuts = rounds + static_cast<int64_t>((heads.size() * score_passes + most_passes) * sizeof(Round));
    tile_ties = cuts + static_cast<int64_t>(heads.size() * sizeof(Cut));
    tile_offsets = tile_ties + tiles * static_cast<int64_t>(sizeof(int64_t));
    mask = tile_offsets + (tiles + 1) * static_cast<int64_t>(sizeof(int64_t));
    bytes = mask + entries;
  }
};

/// Launches a pass for each digit, and returns the one that is to follow them.
Pass search(const State& state, bool across_heads, int tie_bits, Stream stream) {
  Pass pass{};
  for (const bool of_tie : {false, true}) {
    for (int above = of_tie ? tie_bits : 32; above > 0; above -= digit_bits) {
      const int bits = std::min(above, digit_bits);
      pass.digit = {of_tie, above - bits, bits};
      launch("count_digits", count_digits, grid_of(state.tile_count), block_threads, stream, state, pass, across_heads);
      pass = {.index = pass.index + 1, .digit = {}, .previous = pass.digit};
    }
  }
  return pass;
}

void mark_survivors(const State& state, const SelectJob& job, Stream stream) {
  const dim3 tiles = grid_of(state.tile_count);
  if (job.given_mask != nullptr) return launch("count_marked", count_marked, tiles, block_threads, stream, state);
  if (std::ranges::any_of(job.heads, [](const SelectHead& head) { return head.best > 0; }))
    launch("count_ties", count_ties, tiles, block_threads, stream, state, search(state, false, 0, stream));
  launch("mark_quotas", mark_quotas, tiles, block_threads, stream, state, job.nan_found);
  if (job.shared == 0) return;
  const int tie_bits = 31 + static_cast<int>(std::bit_width(job.heads.size()));
  launch("mark_shared", mark_shared, tiles, block_threads, stream, state, search(state, true, tie_bits, stream));
}

bool* mask_of(const SelectJob& job, std::byte* spare) {
  if (job.given_mask != nullptr) return const_cast<bool*>(job.given_mask);  // It is only read.
  return job.mask != nullptr ? job.mask : reinterpret_cast<bool*>(spare);
}

}  // namespace

int64_t select_workspace_bytes(std::span<const SelectHead> heads) { return Layout(heads).bytes; }

void select_and_compact(const SelectJob& job, std::byte* workspace, Stream stream) {
  const Layout layout(job.heads);
  const State state{.head_count = static_cast<int>(job.heads.size()),
                    .tile_count = layout.tiles,
                    .scores = job.scores,
                    .positions = job.positions,
                    .shared = job.shared,
                    .heads = reinterpret_cast<Head*>(workspace),
                    .rounds = reinterpret_cast<Round*>(workspace + layout.rounds),
                    .cuts = reinterpret_cast<Cut*>(workspace + layout.cuts),
                    .tile_ties = reinterpret_cast<int64_t*>(workspace + layout.tile_ties),
                    .tile_offsets = reinterpret_cast<int64_t*>(workspace + layout.tile_offsets),
                    .mask = mask_of(job, workspace + layout.mask)};
  std::vector<Head> heads;
  Head next{};
  for (const SelectHead& head : job.heads) {
    heads.push_back({head, next.first_entry, next.first_tile});
    next.first_entry += head.length;
    next.first_tile += ceil_div(head.length, tile_entries);
  }
  for_tables(std::span<const Head>(heads), [&](const Table<Head>& table) {
    launch("set_up", set_up, grid_of(table.count, job.shared > 0 ? most_passes : score_passes), block_threads, stream,
           state, table, job.nan_found);
  });
  mark_survivors(state, job, stream);
  launch("place_tiles", place_tiles, grid_of(1), block_threads, stream, state, job.counts);
  for_tables<8>(job.planes, [&](const Table<Plane, 8>& planes) {
    launch("copy_survivors", copy_survivors, grid_of(layout.tiles, planes.count), block_threads, stream, state, planes,
           job.slack);
  });
}

}  // namespace kvpress::cuda
