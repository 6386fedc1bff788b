#pragma once

#include <cstddef>
#include <cstdint>
#include <kvpress/ops/row_format.hpp>
#include <span>

// The CUDA launchers. Spans are in host memory and pointers in device memory. None of them waits for the device, and
// no block of a kernel depends on another of the same launch.
namespace kvpress::cuda {

using Stream = void*;  ///< A cudaStream_t

/// A contiguous plane of rows, and where its survivors go.
struct Plane {
  std::byte* rows;
  std::byte* compacted;
  int64_t row_bytes;
};

struct SelectHead {
  int64_t offset;  ///< In the planes and the positions
  int64_t length;
  int64_t first;
  int64_t last;
  int64_t best;
};

/// As ops::TopK. With a `given_mask` there is nothing to select, and only the compaction runs.
struct SelectJob {
  std::span<const SelectHead> heads;
  const float* scores = nullptr;
  int64_t shared = 0;
  const int32_t* positions = nullptr;
  const bool* given_mask = nullptr;

  bool* mask = nullptr;  ///< An optional result
  std::span<const Plane> planes;
  int64_t slack = 0;
  int64_t* counts = nullptr;
  int64_t* nan_found = nullptr;
};

int64_t select_workspace_bytes(std::span<const SelectHead> heads);
void select_and_compact(const SelectJob& job, std::byte* workspace, Stream stream);

/// `scores` and `indices` are contiguous [heads, entries]. `nan_found` must start as 0.
void masked_key_indices(const float* scores, int64_t heads, int64_t entries, float threshold, int32_t* indices,
                        int64_t* counts, int64_t* nan_found, Stream stream);

struct Rows {
  int64_t first;
  int64_t count;
};

/// `tails` are the rows that each head's `indices` ([heads, width]) point into.
void evict_tail(std::span<const Plane> planes, std::span<const Rows> tails, const int32_t* indices, int64_t width,
                const int64_t* counts, Stream stream);

void rank_of_last(const float* scores, std::span<const Rows> heads, float* ranks, Stream stream);

struct ByteCopy {
  std::byte* from;
  std::byte* to;
  int64_t bytes;
};

void copy_bytes(std::span<const ByteCopy> copies, Stream stream);

// Edits of the heads of a whole batch, from tables in device memory.

/// Puts values[i] where cells[i] points.
void write_cells(float* const* cells, const float* values, int64_t count, Stream stream);

struct Scores {
  const float* first;
  int64_t count;
};

/// Head h has the runs from ends[h − 1] to ends[h], and its last score ends the last of them.
void rank_of_last_in_runs(const Scores* runs, const int64_t* ends, int64_t heads, float* ranks, Stream stream);

/// A head that loses the first entry of `tail` if its score is below `threshold`.
struct JudgedHead {
  Rows tail;
  int32_t first_plane;
  int32_t planes;
  float threshold;
};

struct EvictionJob {
  const JudgedHead* heads;
  const Plane* planes;
  const float* scores;  ///< [sequences, heads of each]
  int64_t sequences;
  int64_t heads_of_each;
  int64_t most_planes;
  int64_t* outcomes;  ///< [sequences, 1 + heads of each]: whether a score was NaN, and what each head has lost
};

void evict_judged(const EvictionJob& job, Stream stream);

/// [tokens, heads, dim] of a floating type. Strides are in elements.
struct Vectors {
  std::byte* data;
  RowType type;
  int64_t token_stride;
  int64_t head_stride;
};

/// One head of a cache with a floating type: pointers to its first row, or for append() to its first free one.
struct CacheHead {
  std::byte* keys;
  std::byte* values;
  int32_t* positions;
  int64_t length;
};

void append(std::span<const CacheHead> heads, RowFormat format, const Vectors& keys, const Vectors& values,
            int64_t tokens, int64_t first_position, Stream stream);

constexpr int64_t max_head_dim = 256;

/// Work is shared out in tiles of this many keys.
constexpr int tile_keys = 64;

/// A RowType, as tables hold it.
using RowTypeByte = uint8_t;

/// Some entries of one head of one part. There is at least one.
struct Run {
  const std::byte* keys;
  const std::byte* values;
  const int32_t* positions;
  const float* bias;            ///< Or null
  const uint16_t* calibration;  ///< [3, dim], or null
  int32_t length;
  RowTypeByte key_type;
  RowTypeByte value_type;
  int32_t first_tile;  ///< The tiles of the runs before it in its list

  constexpr int32_t end_tile() const { return first_tile + (length + tile_keys - 1) / tile_keys; }
};

struct AttentionTable;

/// Attention as a table from AttentionTables lays it out. The launches depend on nothing that the table holds, so a
/// graph can replay them over a new one.
struct AttentionJob {
  const AttentionTable* table;
  int64_t first_reader;  ///< A reader is one token's queries for one head. They count token by token.
  int64_t readers;       ///< Those that the table lacks get zeros.
  int64_t heads;
  int64_t group;
  int64_t dim;
  Vectors queries;
  Vectors output;
  float scale;
  float* states;  ///< Room for AttentionTables::workspace_floats()
};

void attention(const AttentionJob& job, Stream stream);

/// Norms and rotates a step's queries and keys in place. With a table, it also appends each token's key and value.
struct HeadsJob {
  Vectors queries;
  Vectors keys;
  Vectors values;
  int64_t tokens;
  int64_t query_heads;
  int64_t heads;
  int64_t dim;
  const float* query_norm;  ///< [dim], or null
  const float* key_norm;
  float epsilon;
  const float* cos;  ///< [tokens, pairs]
  const float* sin;
  int64_t pairs;
  const AttentionTable* table;  ///< Or null
};

void prepare_heads(const HeadsJob& job, Stream stream);

/// Contiguous [rows, width] of a floating type.
struct Matrix {
  std::byte* data;
  RowType type;
  int64_t rows;
  int64_t width;
};

/// With `accumulate`, the result is added to `output`.
void rms_norm(const Matrix& input, const float* weight, float epsilon, const Matrix& output, bool accumulate,
              Stream stream);

/// Each row of `both` holds the gates, and then what they multiply. The activation is SiLU, or else GELU.
void gate(const Matrix& both, bool silu, const Matrix& output, Stream stream);

struct PlacedRun {
  Run run;
  int64_t first_target_row;
};

/// As ops::UnpackedRows describes it.
struct UnpackJob {
  const PlacedRun* runs;
  int64_t run_count;
  int64_t tiles;
  int64_t dim;
  Matrix keys;
  Matrix values;
  float bias_factor;
};

void unpack_runs(const UnpackJob& job, Stream stream);

/// As ops::PartialAttention describes them.
struct MergeJob {
  Matrix own;                     ///< [heads × tokens × group, width]
  const float* own_log_sums;      ///< [group, heads × tokens]
  Matrix shared;                  ///< [splits × heads × tokens × group, width]
  const float* shared_log_sums;   ///< For each of its rows
  const int32_t* shared_lengths;  ///< [splits, heads]
  int64_t heads;
  int64_t group;
  Matrix output;  ///< [tokens × heads × group, dim]
};

void merge_partial_attention(const MergeJob& job, Stream stream);

/// For each of the `heads` in `vectors`: the channels' means, and their root mean squares about the means as bfloat16.
/// `moments` is [heads, 2, dim].
void channel_moments(const Matrix& vectors, std::span<const Rows> heads, float* moments, Stream stream);

/// One head's rows to encode, and where they go.
struct EncodedHead {
  Rows rows;
  int64_t first_target_row;
};

/// Writes `vectors` as calibrated rows of `format`. `calibration` is bfloat16 [heads, 3, dim].
void encode_calibrated(const Matrix& vectors, std::span<const EncodedHead> heads, const uint16_t* calibration,
                       bool are_keys, RowFormat format, std::byte* rows, Stream stream);

/// How to choose one sequence's token, as in ops::Draw.
struct Draw {
  double point;
  double temperature;
  double top_p;
  int32_t top_k;
  int32_t forced;  ///< Negative for none
  float penalty;
  int32_t first_penalised;  ///< In SamplingJob::penalised, where a sequence has each token once
  int32_t penalised;
};

constexpr int64_t max_sampled_vocabulary = 1 << 22;

struct SamplingJob {
  const float* logits;  ///< [sequences, vocabulary]
  int64_t sequences;
  int64_t vocabulary;
  const Draw* draws;
  const int32_t* penalised;
  float* scratch;  ///< Like the logits, if any token is penalised
  float* choices;  ///< [sequences, 2]: the token, and its log-probability, which is NaN unless all logits are finite
};

void sample(const SamplingJob& job, Stream stream);

/// As ops::received_attention, or with `peak` as ops::peak_attention.
struct ReceivedJob {
  /// Promises queries and keys of one 16-bit type, in aligned words of 8 channels, with a dim of up to max_head_dim.
  bool on_tensor_cores;
  std::span<const CacheHead> heads;
  int64_t group;
  RowFormat format;
  Vectors queries;
  int64_t tokens;
  int64_t first_position;
  float scale;
  int64_t sliding_window;
  bool peak;
  float* output;  ///< [group, all heads' entries]
};

int64_t received_workspace_bytes(const ReceivedJob& job);
void received_attention(const ReceivedJob& job, std::byte* workspace, Stream stream);

// Of the current device.
/// Why it cannot run these kernels, such as that it or its driver is too old. Null if it can; else call nothing here.
const char* kernel_fault();
int64_t free_bytes();
int64_t multiprocessor_count();

}  // namespace kvpress::cuda
