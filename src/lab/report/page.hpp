#pragma once

#include <filesystem>

#include "core/json.hpp"
#include "report/chart.hpp"
#include "report/results.hpp"
#include "report/table.hpp"

namespace kvpress::detail {

/// The page of an experiment. Headings and all else that users' files can reach are text; a `caption` is HTML.
class Page {
 public:
  /// Without a heading, these go on with the last section.
  void add(std::string_view heading, std::string_view caption, const Chart& chart);
  void add(std::string_view heading, std::string_view caption, const ResultTable& table);
  /// Each item's graded replies side by side, and compared with the first. The items in which most grades changed come
  /// first, and then those in which most answers did. Without results, it adds nothing.
  void add_answers(std::string_view heading, std::span<const Result* const> results);

  void write(const std::filesystem::path& file, std::string_view title) const;

 private:
  void begin_section(std::string_view heading, std::string_view caption);

  std::string body_;
};

// The cells of columns that all experiments have.
inline auto count_cell(bool Outcome::* holds) {
  return [=](const Result& result) { return result.count(holds); };
}
inline auto mean_cell(double Outcome::* measure, int decimals) {
  return [=](const Result& result) { return fmt::format("{:.{}f}", result.mean(measure), decimals); };
}
std::string cache_cell(const Result& result);

/// As "-0.12 (-0.20 to -0.03)", with each number times `factor`.
std::string format_change(const Interval& change, int decimals, double factor = 1);
/// As the fields `key`, `key_low` and `key_high` of a line of results.
void add_interval(OrderedJson& line, const std::string& key, const Interval& interval);

}  // namespace kvpress::detail
