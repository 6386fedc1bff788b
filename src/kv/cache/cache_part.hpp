#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <kvpress/cache/replacement.hpp>
#include <kvpress/core/token.hpp>
#include <kvpress/ops/cached_heads.hpp>
#include <kvpress/ops/select.hpp>
#include <kvpress/ops/threshold.hpp>
#include <memory>
#include <string>
#include <vector>

#include "cache/byte_meter.hpp"
#include "cache/coverage.hpp"

namespace kvpress::detail {

/// The column that holds, for renumbered keys, how far each was moved from its token's position.
constexpr std::string_view rope_offset_column = "rope_offset";

/// Heads of these lengths, one after another.
std::vector<ops::Segment> packed_segments(std::span<const int64_t> lengths);

/// Some of a sequence's entries in one layer: its tail, or a sealed part. Each head is a segment of rows in planes that
/// all heads share: keys, values, positions and any named float32 columns. An edit moves all planes together.
///
/// A tail has a little slack after each head. A sealed part has none, and its planes are never written to, because
/// forks hold them too. A rounded part is a sealed one with a calibration.
///
/// An edit whose outcome only the device knows leaves it pending, so that a step can read all layers' outcomes at once.
/// Whatever needs the segments before then reads its own.
class CachePart {
 public:
  enum Plane : size_t { keys, values, positions, first_column };

  CachePart(int64_t heads, RowFormat format, at::Device device, ByteMeter& meter);
  /// A tail, from planes that hold the heads' entries one after another.
  CachePart(RowFormat format, std::vector<at::Tensor> packed, std::vector<std::string> columns,
            std::span<const int64_t> lengths, Coverage coverage, ByteMeter& meter);
  CachePart(CachePart&&) = default;
  CachePart& operator=(CachePart&&) = default;

  /// For another sequence: the same planes if it is sealed, else a copy.
  CachePart fork(ByteMeter& meter) const;
  /// The same planes in any case, for a sequence that only reads them, and only while this part stays as it is.
  CachePart lend(ByteMeter& meter) const;
  /// Likewise, with only the entries in `range`.
  CachePart lend(ByteMeter& meter, TokenRange range);
  /// Each head's rows of the entries in `range`. If the positions may have gaps, it reads host_positions().
  std::vector<ops::Segment> segments_in(TokenRange range);
  /// `meter` hears of its allocations from now on.
  void charge_to(ByteMeter& meter) { meter_ = &meter; }
  /// A tail with the entries of all `parts`, whose tokens follow each other, and room for `room` more tokens. With a
  /// room of 0 it has no slack.
  static CachePart join(std::span<const CachePart* const> parts, RowFormat format, int64_t room);
  /// Gives the slack back.
  void seal();
  /// Takes out the tokens before `position`, among which no other part may lie.
  CachePart split_front(int64_t position);

  /// Rows after each head of a tail that expects more.
  static constexpr int64_t least_slack = 32;
  /// The most rows that a tail keeps for this many entries.
  static int64_t most_rows(int64_t entries, int64_t heads) { return entries + entries / 14 + 48 * heads; }
  /// Of a key, a value, a position and the columns.
  static int64_t bytes_per_row(RowFormat format, int64_t columns) { return bytes_per_entry(format, format, columns); }

  /// Makes it a rounded part. `calibration` is [heads, 3, dim], and format() is then the keys' alone.
  void set_calibration(std::shared_ptr<const at::Tensor> calibration, RowFormat value_format);
  /// Null unless it is a rounded part.
  const std::shared_ptr<const at::Tensor>& calibration() const { return calibration_; }
  /// Between the rows of the keys' or the values' plane and plain float32 vectors, for heads of these `lengths`,
  /// packed.
  at::Tensor decode(size_t index, const at::Tensor& stored, std::span<const int64_t> lengths) const;
  at::Tensor encode(size_t index, const at::Tensor& vectors, std::span<const int64_t> lengths) const;

  RowFormat format() const { return format_; }
  RowFormat value_format() const { return value_format_; }
  at::Device device() const { return planes_[keys].device(); }
  int64_t heads() const { return std::ssize(segments_); }
  std::span<const ops::Segment> segments() const;
  std::vector<int64_t> lengths() const;
  int64_t entries() const;
  const Coverage& coverage() const { return coverage_; }
  ops::CachedHeads rows() const;

  const at::Tensor& plane(size_t index) const { return planes_[index]; }
  std::span<const at::Tensor> planes() const { return planes_; }
  at::Tensor head_rows(size_t index, int64_t head) const;
  /// A copy of a plane's entries, without the slack.
  at::Tensor packed(size_t index) const;
  /// The plane of positions on the CPU. It waits for the device; a sealed part does so once.
  const at::Tensor& host_positions();
  const std::vector<std::string>& columns() const { return columns_; }
  /// The plane of a column, or 0 if there is none of this name.
  size_t find_column(std::string_view name) const;
  /// Finds or makes a column. Entries have `0` in it until they are written.
  size_t column(std::string_view name);
  void rename_column(const std::string& from, const std::string& to) { std::ranges::replace(columns_, from, to); }
  /// Call it before writing into a plane of a part that may be sealed, which then gets its own copy.
  void make_writable(size_t index);
  void write_packed(size_t index, const at::Tensor& entries);
  /// Writes `tail` ([heads, count]) to each head's last entries.
  void write_tail(size_t index, const at::Tensor& tail);

  /// Takes `packed` planes in place of its own, without slack. The positions are on the CPU.
  void replace(std::vector<at::Tensor> packed, std::vector<std::string> columns, std::span<const int64_t> lengths);
  /// For a rounded part that is about to take later entries.
  void cover_until(int64_t end);

  int64_t row_bytes() const;
  /// Without a calibration, which parts may share.
  int64_t bytes() const;
  /// Whether the planes came from the sequence that this one was forked from.
  bool is_inherited() const { return inherited_; }
  /// Equal for sealed parts that hold the same planes. Holding it keeps none of them alive.
  const std::shared_ptr<const void>& identity() const { return identity_; }

  /// False if the part is sealed after this step, so that slack would only have to be copied away again.
  void expect_more(bool more) { expects_more_ = more; }
  void reserve(int64_t tokens);
  /// `new_keys` and `new_values` are [tokens, heads, dim].
  void append(const at::Tensor& new_keys, const at::Tensor& new_values, int64_t first_position);
  /// The bookkeeping of append(), for rows that a kernel has written for a whole batch.
  void note_appended(int64_t tokens, int64_t first_position);

  // Taking entries out, in eviction.cpp.
  /// `nan_message` is thrown when the outcome is read, if a score was NaN.
  void keep(const ops::TopK& top, std::string nan_message);
  void keep(const at::Tensor& mask);
  void evict_tail(int64_t tail, const ops::MaskedKeys& masked, std::string nan_message);
  /// Drops the `count` entries before the `newest`, all within the unbroken tail. It leaves no slack.
  void cut_out(int64_t count, int64_t newest);
  /// The bookkeeping of evict_tail(), for rows that a kernel has moved for a whole batch.
  void note_evicted(int64_t unbroken_tail, const at::Tensor& counts, const at::Tensor& nan_found,
                    std::string nan_message);

  // These two also serve a sealed part, as they only move where its heads start.
  void keep_newest(int64_t count);
  /// If the positions may have gaps, it reads host_positions().
  void drop_before(int64_t position);

  /// The int64 tensors that settle() needs, joined in this order. Empty if nothing is pending.
  std::vector<at::Tensor> pending() const;
  void settle(std::span<const int64_t> outcome);
  void settle();

 private:
  struct Pending {
    at::Tensor counts;
    at::Tensor nan_found;
    std::string nan_message;
    std::optional<int64_t> slack;  ///< If given, the counts are the lengths in new planes; else they were evicted.
  };

  CachePart(const CachePart&) = default;
  int64_t slack_for(int64_t total_entries) const;
  void adopt(std::vector<at::Tensor> planes);
  void renew_identity();
  void lay_out(std::span<const int64_t> head_lengths, int64_t slack);
  void reallocate(int64_t extra_room);
  void release_excess();
  void note_gaps(int64_t unbroken_tail);
  /// For each head.
  std::vector<int64_t> entries_before(int64_t position);
  void shorten_fronts(const std::function<int64_t(const ops::Segment& head)>& count);

  RowFormat format_;
  RowFormat value_format_ = format_;
  std::shared_ptr<const at::Tensor> calibration_;
  std::vector<at::Tensor> planes_;
  std::vector<std::string> columns_;
  std::vector<ops::Segment> segments_;
  std::vector<int64_t> limits_;  ///< The row at which each head's room ends.
  Coverage coverage_;
  Pending pending_;
  ByteMeter* meter_;
  std::shared_ptr<const void> identity_;  ///< Set once it is sealed.
  at::Tensor host_positions_;             ///< As last read
  bool expects_more_ = true;
  bool inherited_ = false;
};

}  // namespace kvpress::detail
