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

/// One head's entries in one part of a cache with a floating type. There is at least one.
struct AttendedPart {
  const std::byte* keys;
  const std::byte* values;
  const int32_t* positions;
  const float* bias;  ///< Or null
  int32_t length;
  RowType type;
};

/// A head's sealed parts and then its open one, whose last `tokens` entries belong to the queries from row
/// `first_token` on.
struct AttendedHead {
  std::span<const AttendedPart> parts;
  int32_t first_token;
  int32_t tokens;
};

struct AttentionJob {
  std::span<const AttendedHead> heads;  ///< Sequence after sequence
  int64_t heads_per_sequence;
  int64_t group;
  int64_t dim;
  Vectors queries;
  Vectors output;
  float scale;
  int64_t sliding_window;
};

int64_t attention_workspace_bytes(const AttentionJob& job);
void attention(const AttentionJob& job, std::byte* workspace, Stream stream);

/// As ops::received_attention, or with `peak` as ops::peak_attention.
struct ReceivedJob {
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
int64_t free_bytes();
bool has_flash_attention();

}  // namespace kvpress::cuda
