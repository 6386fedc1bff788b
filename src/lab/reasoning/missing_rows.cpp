#include <fmt/ranges.h>

#include <set>

#include "reasoning/rows.hpp"

namespace kvpress::detail {

std::string missing_rows(std::span<const StoredRow> rows, std::span<const std::filesystem::path> files) {
  constexpr size_t most_listed = 16;
  std::map<int64_t, std::set<int64_t>> ranks_by_world_size;
  int64_t total = 0;
  for (const StoredRow& row : rows) {
    if (row.rank.world_size > 0) ranks_by_world_size[row.rank.world_size].insert(row.rank.rank);
    total = std::max(total, row.total_rows);
  }
  std::vector<std::string> gaps;
  for (auto& [world_size, ranks] : ranks_by_world_size) {
    for (const std::filesystem::path& file : files) {
      const std::optional<int64_t> rank = split_rank_path(file).second;
      if (rank && total == 0 && is_empty_among(file, files.size())) ranks.insert(*rank);  // It may have had no rows.
    }
    std::vector<std::string> missing;
    const int64_t with_rows = total > 0 ? std::min(total, world_size) : world_size;
    for (int64_t rank = 0; rank < with_rows && missing.size() <= most_listed; ++rank) {
      if (!ranks.contains(rank)) missing.push_back(missing.size() < most_listed ? std::to_string(rank) : "...");
    }
    if (missing.size() == 1) gaps.push_back(fmt::format("rank {} of {} is missing", missing[0], world_size));
    if (missing.size() > 1)
      gaps.push_back(fmt::format("ranks {} of {} are missing", fmt::join(missing, ", "), world_size));
  }
  if (std::ssize(rows) < total)
    gaps.push_back(fmt::format("only {} of the run's {} rows are given", rows.size(), total));
  return fmt::to_string(fmt::join(gaps, "; "));
}

}  // namespace kvpress::detail
