#pragma once

#include "floats.cuh"

// The dot products of some vectors that a block holds with tile after tile of others. Two classes compute them, and
// leave the same patch of them in each thread.
namespace kvpress::cuda {

constexpr int product_threads = 128;
constexpr int held_vectors = 128;
constexpr int tile_vectors = 64;
constexpr int patch_rows = 4;  ///< Of the held vectors
constexpr int patch_columns = 16;
constexpr int row_lanes = tile_vectors / patch_columns;  ///< These neighbours have the same rows.

using Patch = float[patch_rows][patch_columns];

// Where a thread's patch lies. It is how tensor cores leave their results.
__device__ inline int first_row_of_warp() { return static_cast<int>(threadIdx.x) / warp_lanes * warp_lanes; }
__device__ inline int patch_row(int i) {
  return first_row_of_warp() + static_cast<int>(threadIdx.x) % warp_lanes / row_lanes + 8 * i;
}
__device__ inline int patch_column(int j) { return j / 2 * 8 + static_cast<int>(threadIdx.x) % row_lanes * 2 + j % 2; }

/// At least one vector. A patch has arbitrary products beyond them.
template <class Start>
struct SomeVectors {
  RowType type;
  int dim;
  int count;
  Start start_of;  ///< From a vector's index to its address

  __device__ const std::byte* operator[](int index) const { return start_of(lesser(index, count - 1)); }
};

template <class Start>
__device__ SomeVectors<Start> some_vectors(RowType type, int64_t dim, int64_t count, const Start& start_of) {
  return {type, static_cast<int>(dim), static_cast<int>(count), start_of};
}

/// On tensor cores, for vectors of `Type` in aligned words, with up to 32 × `Chunks` channels.
///
/// A dot product does not depend on the order of the channels. So a lane takes a whole word of them, in place of the
/// scattered pairs that the instruction would give it, and does so on both sides.
template <RowType Type, int Chunks>
class TensorProducts {
 public:
  static constexpr bool are_scalar = false;

  template <class Held>
  __device__ explicit TensorProducts(const Held& held) {
#pragma unroll
    for (int i = 0; i < patch_rows; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kept_chunks; ++chunk) held_[chunk][i] = word_of(held, patch_row(i), own_word(chunk));
    }
  }

  /// The whole block must call it. `products` must start as 0.
  template <class Held, class Tile>
  __device__ void multiply(const Held& held, const Tile& tile, Patch& products) const {
    __shared__ Staged staged;
    __syncthreads();  // The last tile has been read.
#pragma unroll 8
    for (int round = 0; round < tile_vectors * words / product_threads; ++round) {
      const int index = round * product_threads + static_cast<int>(threadIdx.x);
      staged[index / words][index % words] = word_of(tile, index / words, index % words);
    }
    __syncthreads();
    if (first_row_of_warp() >= held.count) return;
#pragma unroll
    for (int chunk = 0; chunk < kept_chunks; ++chunk) add_chunk(held_[chunk], staged, chunk, products);
#pragma unroll 1
    for (int chunk = kept_chunks; chunk < Chunks; ++chunk) {
      Word16 left[patch_rows];
#pragma unroll
      for (int i = 0; i < patch_rows; ++i) left[i] = word_of(held, patch_row(i), own_word(chunk));
      add_chunk(left, staged, chunk, products);
    }
  }

 private:
  static constexpr int words = Chunks * row_lanes;
  static constexpr int kept_chunks = Chunks < 4 ? Chunks : 4;  ///< In registers. Others are read for each tile.

  /// With the spare words, the two rows that eight lanes read at once lie in different banks.
  using Staged = Word16[tile_vectors][words + row_lanes];

  __device__ static int own_word(int chunk) { return chunk * row_lanes + static_cast<int>(threadIdx.x) % row_lanes; }

  template <class Vectors>
  __device__ static Word16 word_of(const Vectors& vectors, int index, int word) {
    Word16 loaded{};
    if (word * lane_channels < vectors.dim) read_only(vectors[index] + word * sizeof(Word16), loaded.parts);
    return loaded;
  }

  /// To the rows i and i + 1 and the columns j and j + 1.
  __device__ static void add_word(const Word16& upper, const Word16& lower, const Word16& right, Patch& products, int i,
                                  int j) {
    float sums[4] = {products[i][j], products[i][j + 1], products[i + 1][j], products[i + 1][j + 1]};
#pragma unroll
    for (int p = 0; p < 4; p += 2) {
      const uint32_t left_pairs[4] = {upper.parts[p], lower.parts[p], upper.parts[p + 1], lower.parts[p + 1]};
      const uint32_t right_pairs[2] = {right.parts[p], right.parts[p + 1]};
      add_tensor_product<Type>(left_pairs, right_pairs, sums);
    }
#pragma unroll
    for (int s = 0; s < 4; ++s) products[i + s / 2][j + s % 2] = sums[s];
  }

  __device__ static void add_chunk(const Word16 (&left)[patch_rows], const Staged& staged, int chunk, Patch& products) {
#pragma unroll
    for (int j = 0; j < patch_columns; j += 2) {
      const Word16 right = staged[4 * j + threadIdx.x % warp_lanes / row_lanes][own_word(chunk)];
#pragma unroll
      for (int i = 0; i < patch_rows; i += 2) add_word(left[i], left[i + 1], right, products, i, j);
    }
  }

  Word16 held_[kept_chunks][patch_rows];
};

/// In float32, for vectors of any floating types and any dim.
class ScalarProducts {
 public:
  static constexpr bool are_scalar = true;

  template <class Held>
  __device__ explicit ScalarProducts(const Held& /*held*/) {}

  /// The whole block must call it. `products` must start as 0.
  template <class Held, class Tile>
  __device__ void multiply(const Held& held, const Tile& tile, Patch& products) const {
    __shared__ Staged<held_vectors> left;
    __shared__ Staged<tile_vectors> right;
    for (int first_channel = 0; first_channel < held.dim; first_channel += warp_lanes) {
      left.fill(held, first_channel);
      right.fill(tile, first_channel);
      __syncthreads();
      if (first_row_of_warp() < held.count) add_staged(left, right, tile.count, products);
      __syncthreads();  // The next round stages other channels.
    }
  }

 private:
  static constexpr int quads = warp_lanes / 4;
  struct alignas(16) Quad {
    float channels[4];
  };

  /// A warp's worth of channels. The spare quad spreads the rows over the banks of shared memory.
  template <int Count>
  struct Staged {
    Quad rows[Count][quads + 1];

    /// Rows beyond the vectors keep what they had.
    template <class Vectors>
    __device__ void fill(const Vectors& vectors, int first_channel) {
      const int lane = static_cast<int>(threadIdx.x) % warp_lanes;
      const bool exists = first_channel + lane < vectors.dim;
      for (int row = static_cast<int>(threadIdx.x) / warp_lanes; row < vectors.count;
           row += product_threads / warp_lanes)
        rows[row][lane / 4].channels[lane % 4] =
            exists ? load_float(vectors[row], vectors.type, first_channel + lane) : 0;
    }
  };

  __device__ static void add_staged(const Staged<held_vectors>& left, const Staged<tile_vectors>& right, int columns,
                                    Patch& products) {
#pragma unroll 1
    for (int quad = 0; quad < quads; ++quad) {
      Quad own[patch_rows];
#pragma unroll
      for (int i = 0; i < patch_rows; ++i) own[i] = left.rows[patch_row(i)][quad];
#pragma unroll
      for (int j = 0; j < patch_columns; ++j) {
        if (j / 2 * 8 >= columns) continue;
        const Quad other = right.rows[patch_column(j)][quad];
#pragma unroll
        for (int i = 0; i < patch_rows; ++i) {
          for (int c = 0; c < 4; ++c) products[i][j] += own[i].channels[c] * other.channels[c];
        }
      }
    }
  }
};

}  // namespace kvpress::cuda
