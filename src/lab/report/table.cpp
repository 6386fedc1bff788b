#include "report/table.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "report/html.hpp"

namespace kvpress::detail {

std::string ResultTable::html(const std::vector<size_t>& marked) const {
  const auto line = [&](const std::vector<std::string>& cells, std::string_view tag, bool is_marked) {
    std::string text = is_marked ? R"(<tr class="best">)" : "<tr>";
    for (size_t i = 0; i < cells.size(); ++i) {
      text += fmt::format("<{0}{1}>{2}</{0}>", tag, i > 0 && alignments[i] == 'l' ? R"( class="left")" : "",
                          escape_html(cells[i]));
    }
    return text + "</tr>\n";
  };
  std::string text = "<div class=\"scroll\"><table>\n" + (header.empty() ? "" : line(header, "th", false));
  for (size_t i = 0; i < rows.size(); ++i) text += line(rows[i], "td", std::ranges::count(marked, i) > 0);
  return text + "</table></div>\n";
}

std::string format_change(const Interval& change, int decimals, double factor) {
  if (!change.is_bounded()) return fmt::format("{:+.{}f}", factor * change.mean, decimals);
  return fmt::format("{1:+.{0}f} ({2:+.{0}f} to {3:+.{0}f})", decimals, factor * change.mean, factor * change.low,
                     factor * change.high);
}

}  // namespace kvpress::detail
