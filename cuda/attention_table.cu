#include <cstring>

#include "attention_table.hpp"
#include "common.cuh"

namespace kvpress::cuda {
namespace {

/// These bound a table and its states to some tens of MiB, and keep the count of tiles within 32 bits.
constexpr size_t most_readers = 1 << 13;
constexpr int32_t most_tiles = 1 << 30;

}  // namespace

int64_t attention_blocks(int64_t group) {
  return std::max<int64_t>(1, int64_t{resident_attention_blocks} * multiprocessors() / ceil_div(group, block_queries));
}

void AttentionTables::start(int64_t layers, int64_t group, int64_t dim) {
  group_ = group;
  dim_ = dim;
  blocks_ = attention_blocks(group);
  layer_ = most_states_ = tiles_ = 0;
  bytes_.resize(layers * sizeof(AttentionTable));
  readers_.clear();
  fresh_rows_.clear();
  cells_.clear();
}

void AttentionTables::add(Reader reader) {
  reader.first_tile = tiles_;
  tiles_ += reader.open.end_tile();
  readers_.push_back(reader);
}

void AttentionTables::add(FreshRow row, std::span<float* const> cells) {
  row.first_cell = static_cast<int32_t>(cells_.size());
  row.cells = static_cast<int32_t>(cells.size());
  cells_.insert(cells_.end(), cells.begin(), cells.end());
  fresh_rows_.push_back(row);
}

bool AttentionTables::is_full() const { return readers_.size() >= most_readers || tiles_ >= most_tiles; }

template <class Item>
TableArray<Item> AttentionTables::append(const std::vector<Item>& items) {
  const int64_t first = ceil_div(std::ssize(bytes_), 8) * 8;
  const std::span<const std::byte> added = std::as_bytes(std::span(items));
  bytes_.resize(first);
  bytes_.insert(bytes_.end(), added.begin(), added.end());
  return {first - layer_ * static_cast<int64_t>(sizeof(AttentionTable))};
}

void AttentionTables::end_layer(int64_t sliding_window) {
  const auto tiles_per_block = static_cast<int32_t>(ceil_div(tiles_, blocks_));
  std::vector<int32_t> first_readers;
  int32_t states = 0;
  for (int32_t index = 0; index < std::ssize(readers_); ++index) {
    Reader& reader = readers_[index];
    const int32_t last_block = (reader.first_tile + reader.open.end_tile() - 1) / tiles_per_block;
    first_readers.resize(last_block + 1, index);
    reader.first_state = states;
    reader.states = last_block + 1 - reader.first_tile / tiles_per_block;
    states += reader.states;
  }
  first_readers.resize(blocks_);
  most_states_ = std::max<int64_t>(most_states_, states);

  const AttentionTable table{.tiles = tiles_,
                             .tiles_per_block = tiles_per_block,
                             .reader_count = static_cast<int32_t>(readers_.size()),
                             .sliding_window = static_cast<int32_t>(std::min<int64_t>(sliding_window, INT32_MAX)),
                             .readers = append(readers_),
                             .first_readers = append(first_readers),
                             .fresh_rows = append(fresh_rows_),
                             .cells = append(cells_)};
  std::memcpy(bytes_.data() + layer_ * sizeof table, &table, sizeof table);
  ++layer_;
  tiles_ = 0;
  readers_.clear();
  fresh_rows_.clear();
  cells_.clear();
}

}  // namespace kvpress::cuda
