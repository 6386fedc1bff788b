#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/row_format.hpp>
#include <map>
#include <span>

// For a press that writes a layer's entries itself, and hands them to a Runner. An entry goes by its id,
// head × 2^32 + position, so the host can match and merge entries.
namespace kvpress {

constexpr int64_t ids_of_a_head = int64_t{1} << 32;

/// The column that attention adds to the entries' logits.
constexpr std::string_view logit_bias_column = "logit_bias";

/// Copies of entries, which belong to no cache. The tensors are contiguous.
struct Entries {
  at::Tensor ids;                             ///< [entries], int64, rising, on the CPU
  at::Tensor keys;                            ///< [entries, ...], as from ops::encode_rows()
  at::Tensor values;                          ///< Likewise
  std::map<std::string, at::Tensor> columns;  ///< Each [entries], float32

  /// How many of them each head has.
  std::vector<int64_t> lengths(int64_t heads) const;
  /// Copies of those that `mask` ([entries], bool, on the CPU) marks.
  Entries selected(const at::Tensor& mask) const;
};

/// The ids of the entries that `mask` ([heads, count], on the CPU) marks, from this head and position on.
at::Tensor entry_ids(const at::Tensor& mask, int64_t first_head, int64_t first_position);
at::Tensor heads_in(const at::Tensor& ids);
at::Tensor positions_in(const at::Tensor& ids);
/// In the order of their ids. An entry has 0 in the columns that only others had.
Entries merge_entries(std::span<const Entries> all);

/// Entries that are rounded already, with one calibration. Heads may be empty.
struct RoundedBlock {
  at::Tensor calibration;  ///< From ops::calibrate(). Neighbours that have the very same tensor share its bytes.
  RowFormat key_format;    ///< Both are quantized.
  RowFormat value_format;
  int64_t first = 0;  ///< The positions lie in [first, end).
  int64_t end = 0;
  Entries entries;
};

/// What is to stand in place of a layer's entries: some of the same, each once, with other keys, values or columns.
/// They keep the columns that it does not name.
struct Replacement {
  Entries exact;  ///< In Layer::format()
  std::vector<RoundedBlock> rounded;
};

/// All that a cache holds for one entry, its position included.
constexpr int64_t bytes_per_entry(RowFormat keys, RowFormat values, int64_t columns) {
  return keys.bytes() + values.bytes() + 4 * (1 + columns);
}

/// What a RoundedBlock takes besides its entries.
constexpr int64_t calibration_bytes(int64_t heads, int64_t dim) { return heads * 3 * dim * 2; }

}  // namespace kvpress
