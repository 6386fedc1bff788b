#pragma once

#include <vector>

#include "kernels.hpp"

// The table that tells the kernels of a layer where all heads of a batch lie. The host plans, and the kernels follow.
namespace kvpress::cuda {

/// Work is shared out in tiles of this many keys.
constexpr int tile_keys = 64;
/// A block reads each key once for this many queries.
constexpr int block_queries = 4;
/// The registers allow no more, so with this many for each multiprocessor all blocks run at once.
constexpr int resident_attention_blocks = 3;

/// A softmax's state is its weighted values, and two floats more: its highest score, and the sum of its weights
/// relative to that.
constexpr int state_extra_floats = 2;

/// The blocks that share a layer's keys, for each `block_queries` of a group.
int64_t attention_blocks(int64_t group);

/// A RowFormat in two bytes.
struct Coding {
  uint8_t type;
  bool calibrated;
};

/// The entries that one token sees in one head of one part. There is at least one.
struct Run {
  const std::byte* keys;
  const std::byte* values;
  const int32_t* positions;
  const int32_t* query_position;
  const float* bias;            ///< Or null
  const uint16_t* calibration;  ///< [3, dim], or null
  int32_t length;
  Coding key_coding;
  Coding value_coding;

  // Set by AttentionTables.
  int32_t reader;
  int32_t first_tile;
  int32_t first_state;  ///< Each block that the run reaches into leaves one.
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
  int32_t readers;
  int32_t sliding_window;
  TableArray<Run> runs;
  TableArray<int32_t> first_runs;    ///< For each block with a tile
  TableArray<int32_t> first_states;  ///< For each reader, and then the number of all
  TableArray<FreshRow> fresh_rows;   ///< For each reader, if the step appends through the table
  TableArray<float*> cells;
};

/// Writes the tables of some layers into one buffer, for one upload. It starts with their AttentionTables, so those
/// keep their addresses from step to step.
class AttentionTables {
 public:
  /// Forgets all, but keeps its memory. The device that is to run the kernels must be the current one.
  void start(int64_t layers, int64_t group, int64_t dim);

  /// Of the current reader.
  void add(Run run);
  void add(FreshRow row, std::span<float* const> cells);
  void end_reader() { ++readers_; }
  void end_layer(int64_t sliding_window);

  /// Whether a caller with more readers should make another table for them.
  bool is_full() const;
  int64_t readers() const { return readers_; }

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
  int32_t readers_ = 0;
  int32_t tiles_ = 0;
  std::vector<Run> runs_;
  std::vector<FreshRow> fresh_rows_;
  std::vector<float*> cells_;
};

}  // namespace kvpress::cuda
