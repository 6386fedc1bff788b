#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <kvpress/ops/cached_heads.hpp>
#include <kvpress/ops/select.hpp>
#include <kvpress/ops/threshold.hpp>
#include <string>
#include <vector>

namespace kvpress::detail {

/// One sequence's entries in one layer. Each head is a segment of rows, followed by a little slack, in planes that all
/// heads share: keys, values, positions and any named float32 columns. An edit moves all planes together.
///
/// An edit whose outcome only the device knows leaves it pending, so that a step can read all layers' outcomes at once.
/// Whatever needs the segments before then reads its own.
class LayerCache {
 public:
  enum Plane : size_t { keys, values, positions, first_column };

  LayerCache(int64_t heads, RowFormat format, at::Device device);
  /// From planes that hold the heads' entries one after another.
  LayerCache(RowFormat format, std::vector<at::Tensor> packed, std::vector<std::string> columns,
             std::span<const int64_t> lengths, int64_t unbroken_tail);
  LayerCache(LayerCache&&) = default;
  LayerCache& operator=(LayerCache&&) = default;
  LayerCache clone() const;

  RowFormat format() const { return format_; }
  at::Device device() const { return planes_[keys].device(); }
  int64_t heads() const { return std::ssize(segments_); }
  std::span<const ops::Segment> segments() const;
  int64_t entries() const;
  /// Every head is known to end with at least this many of the newest tokens.
  int64_t unbroken_tail() const { return unbroken_tail_; }
  ops::CachedHeads rows() const {
    return {planes_[keys], planes_[values], planes_[positions], segments(), format_, consecutive_};
  }

  const at::Tensor& plane(size_t index) const { return planes_[index]; }
  /// A copy of a plane's entries, without the slack.
  at::Tensor packed(size_t index) const;
  const std::vector<std::string>& columns() const { return columns_; }
  /// The plane of a column, or 0 if there is none of this name.
  size_t find_column(std::string_view name) const;
  /// Finds or makes a column. Entries have `0` in it until they are written.
  size_t column(std::string_view name);
  void write_packed(size_t index, const at::Tensor& entries);
  /// Writes `tail` ([heads, count]) to each head's last entries.
  void write_tail(size_t index, const at::Tensor& tail);

  int64_t bytes() const;
  /// The most that was allocated since the last call, counting both copies while rows moved.
  int64_t take_peak_bytes();

  /// `new_keys` and `new_values` are [tokens, heads, dim].
  void append(const at::Tensor& new_keys, const at::Tensor& new_values, int64_t first_position);
  /// `nan_message` is thrown when the outcome is read, if a score was NaN.
  void keep(const ops::TopK& top, std::string nan_message);
  void keep(const at::Tensor& mask);
  void evict_tail(int64_t tail, const ops::MaskedKeys& masked, std::string nan_message);
  void keep_newest(int64_t count);
  void drop_newest(int64_t count);
  void drop_oldest(int64_t count);
  /// It waits for the device, to read the positions.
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
    int64_t slack = -1;  ///< If not negative, the counts are the lengths in new planes; else they were evicted.
  };

  LayerCache(const LayerCache&) = default;
  void adopt(std::vector<at::Tensor> planes);
  void lay_out(std::span<const int64_t> lengths, int64_t slack);
  void reallocate(int64_t extra_room);
  void release_excess();
  void shorten_fronts(const std::function<int64_t(const ops::Segment& head)>& count);

  RowFormat format_;
  std::vector<at::Tensor> planes_;
  std::vector<std::string> columns_;
  std::vector<ops::Segment> segments_;
  std::vector<int64_t> limits_;  ///< The row at which each head's room ends.
  Pending pending_;
  int64_t peak_bytes_ = 0;
  bool consecutive_ = true;  ///< Until an edit may have left gaps in the positions.
  int64_t unbroken_tail_ = 0;
};

}  // namespace kvpress::detail
