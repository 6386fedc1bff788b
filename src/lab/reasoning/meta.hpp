#pragma once

#include <kvpress/reasoning/files.hpp>
#include <map>
#include <optional>
#include <set>

#include "core/json.hpp"

// What the meta of stored rows says about them.
namespace kvpress::detail {

/// Whether the row was recorded without a reply, as it did not fit the model.
bool was_skipped(const Field& meta);

/// Whether kvpress stored the row without a digest of something that it depends on.
bool is_unverified_row(const Field& meta);

/// Whether the trace stood between think tags. If not, it is the teacher's whole reply. Empty if the row does not say.
std::optional<bool> had_think_tags(const reasoning::Row& row, const Field& meta);

/// `{out}.rank{rank}.jsonl`
std::filesystem::path rank_path(const std::filesystem::path& out, int64_t rank);
/// A path without the `.rank{rank}.jsonl` that rank_path() adds, and that rank.
std::pair<std::string, std::optional<int64_t>> split_rank_path(const std::filesystem::path& file);

/// Notices that some rows are less than their run wrote, or was to write.
class RankCoverage {
 public:
  /// Takes note of the files that are empty, as is that of a rank which had no rows.
  explicit RankCoverage(std::span<const std::filesystem::path> files);

  void add(const Field& meta);
  /// Empty if nothing is known to be missing.
  std::string gaps() const;

 private:
  std::set<int64_t> empty_ranks_;
  std::map<int64_t, std::set<int64_t>> ranks_by_world_size_;
  int64_t rows_ = 0;
  int64_t total_rows_ = 0;  ///< 0 if the rows do not state it.
};

}  // namespace kvpress::detail
