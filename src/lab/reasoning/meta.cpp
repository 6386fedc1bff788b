#include "reasoning/meta.hpp"

#include <fmt/ranges.h>

#include <charconv>

#include "store/stored_specs.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {

bool was_skipped(const Field& meta) { return static_cast<bool>(meta["skip_reason"]); }

bool is_unverified_row(const Field& meta) {
  if (!meta["format_version"] || !meta["settings"].is_object()) return false;
  const Field digests = meta["settings"]["digests"];
  return !digests || lacks_digests(meta["settings"]["press"].text_or("none"), digests.json());
}

std::optional<bool> had_think_tags(const reasoning::Row& row, const Field& meta) {
  if (meta["thinking"]) return meta["thinking"].text() != "none";
  if (!meta["think_tags"]) {
    const auto has_tag = [](const std::string& text) { return thinking_after(text) != PromptThinking::unmentioned; };
    return has_tag(row.think) || has_tag(row.teacher_text) ? std::optional(true) : std::nullopt;
  }
  // Without `thinking`, think_tags only says that the vocabulary has the tokens.
  const bool stopped_without_closing = meta["truncated"].flag_or(false) && meta["finish_reason"].text_or("") == "stop";
  return !row.teacher_text.empty() || (meta["think_tags"].flag_or(false) && !stopped_without_closing);
}

std::filesystem::path rank_path(const std::filesystem::path& out, int64_t rank) {
  return fmt::format("{}.rank{}.jsonl", out.string(), rank);
}

std::pair<std::string, std::optional<int64_t>> split_rank_path(const std::filesystem::path& file) {
  constexpr std::string_view mark = ".rank";
  const std::string path = file.lexically_normal();
  const size_t at = path.rfind(mark);
  if (at == std::string::npos) return {path, std::nullopt};
  int64_t rank = 0;
  const auto [end, error] = std::from_chars(path.data() + at + mark.size(), path.data() + path.size(), rank);
  if (error != std::errc() || std::string_view(end) != ".jsonl") return {path, std::nullopt};
  return {path.substr(0, at), rank};
}

RankCoverage::RankCoverage(std::span<const std::filesystem::path> files) {
  for (const std::filesystem::path& file : files) {
    const std::optional<int64_t> rank = split_rank_path(file).second;
    if (std::error_code error; rank && is_empty(file, error)) empty_ranks_.insert(*rank);
  }
}

void RankCoverage::add(const Field& meta) {
  ++rows_;
  if (!meta["format_version"] || !meta["world_size"]) return;
  ranks_by_world_size_[meta["world_size"].integer(1)].insert(meta["rank"].integer(0));
  if (meta["total_rows"]) total_rows_ = std::max(total_rows_, meta["total_rows"].integer(0));
}

std::string RankCoverage::gaps() const {
  constexpr size_t most_listed = 16;
  std::vector<std::string> gaps;
  for (const auto& [world_size, ranks] : ranks_by_world_size_) {
    std::vector<std::string> missing;
    for (int64_t rank = 0; rank < world_size && missing.size() <= most_listed; ++rank) {
      if (total_rows_ > 0 && rank >= total_rows_) break;
      const bool may_have_no_rows = total_rows_ == 0 && empty_ranks_.contains(rank);
      if (!ranks.contains(rank) && !may_have_no_rows)
        missing.push_back(missing.size() < most_listed ? std::to_string(rank) : "...");
    }
    if (missing.size() == 1) gaps.push_back(fmt::format("rank {} of {} is missing", missing[0], world_size));
    if (missing.size() > 1)
      gaps.push_back(fmt::format("ranks {} of {} are missing", fmt::join(missing, ", "), world_size));
  }
  if (rows_ < total_rows_) gaps.push_back(fmt::format("only {} of the run's {} rows are given", rows_, total_rows_));
  return fmt::to_string(fmt::join(gaps, "; "));
}

}  // namespace kvpress::detail
