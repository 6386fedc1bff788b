#pragma once

#include <vector>

#include "kernels.hpp"

// The table that tells the kernels of a layer where all heads of a batch lie. The host plans, and the kernels follow.
namespace kvpress::cuda {

/// A block reads each key once for this many queries.
constexpr int block_queries = 4;
/// The registers allow no more, so with this many for each multiprocessor all blocks run at once.
constexpr int resident_attention_blocks = 3;

/// A softmax's state is its weighted values, and two floats more: its highest score, and the sum of its weights
/// relative to that.
constexpr int state_extra_floats = 2;

/// The blocks that share a layer's keys, for each `block_queries` of a group.
int64_t attention_blocks(int64_t group);

/// One token's queries for one head, and the entries that they see.
struct Reader {
  Run open;           ///< It ends with the token's own entry, and its tiles follow those of the sealed runs.
  const Run* sealed;  ///< They stay on the device from step to step.
  int32_t sealed_runs;

  // Set by AttentionTables.
  int32_t first_tile;   ///< Its runs count their tiles from here.
  int32_t first_state;  ///< Each block that it reaches into leaves one.
  int32_t states;
};

/// Where a token's entry goes in one head.
struct FreshRow {
  std::byte* key;
  std::byte* value;
  int32_t* position_cell;
  int32_t position;
  RowType type;
  int32_t first_cell;  ///< Its cells in the part's columns, which start as 0
  int32_t cells;
};

/// An array that lies `offset` bytes after the start of its table.
template <class Item>
struct TableArray {
  int64_t offset;
};

struct AttentionTable {
  int32_t tiles;
  int32_t tiles_per_block;
  int32_t reader_count;
  int32_t sliding_window;
  TableArray<Reader> readers;
  TableArray<int32_t> first_readers;  ///< For each block
  TableArray<FreshRow> fresh_rows;    ///< For each reader, if the step appends through the table
  TableArray<float*> cells;
};

/// Writes the tables of some layers into one buffer, for one upload, whose size does not depend on the sealed parts. It
/// starts with their AttentionTables, so those keep their addresses from step to step.
class AttentionTables {
 public:
  /// Forgets all, but keeps its memory. The device that is to run the kernels must be the current one.
  void start(int64_t layers, int64_t group, int64_t dim);

  // Of the current layer.
  void add(Reader reader);
  void add(FreshRow row, std::span<float* const> cells);
  void end_layer(int64_t sliding_window);

  /// Whether a caller with more readers should make another table for them.
  bool is_full() const;
  int64_t readers() const { return std::ssize(readers_); }

  std::span<const std::byte> bytes() const { return bytes_; }
  /// What the layer with the most states needs.
  int64_t workspace_floats() const { return most_states_ * group_ * (dim_ + state_extra_floats); }

 private:
  template <class Item>
  TableArray<Item> append(const std::vector<Item>& items);

  int64_t group_ = 0;
  int64_t dim_ = 0;
  int64_t blocks_ = 0;
  int64_t layer_ = 0;
  int64_t most_states_ = 0;
  std::vector<std::byte> bytes_;

  // Of the current layer.
  int32_t tiles_ = 0;
  std::vector<Reader> readers_;
  std::vector<FreshRow> fresh_rows_;
  std::vector<float*> cells_;
};

}  // namespace kvpress::cuda
