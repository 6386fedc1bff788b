#include "report/page.hpp"

#include "core/files.hpp"
#include "report/html.hpp"
#include "text/display.hpp"

namespace kvpress::detail {

void Page::begin_section(std::string_view heading, std::string_view caption) {
  if (!heading.empty()) body_ += fmt::format("<h2>{}</h2>\n", escape_html(heading));
  if (!caption.empty()) body_ += fmt::format("<p>{}</p>\n", caption);
}

void Page::add(std::string_view heading, std::string_view caption, const Chart& chart) {
  begin_section(heading, caption);
  body_ += chart.svg();
}

void Page::add(std::string_view heading, std::string_view caption, const ResultTable& table) {
  const auto add_row = [&](const std::vector<std::string>& cells, std::string_view tag, bool is_marked) {
    body_ += is_marked ? R"(<tr class="best">)" : "<tr>";
    for (size_t i = 0; i < cells.size(); ++i) {
      body_ += fmt::format("<{0}{1}>{2}</{0}>", tag, i > 0 && table.alignments[i] == 'l' ? R"( class="left")" : "",
                           escape_html(cells[i]));
    }
    body_ += "</tr>\n";
  };
  begin_section(heading, caption);
  body_ += "<div class=\"scroll\"><table>\n";
  if (!table.header.empty()) add_row(table.header, "th", false);
  for (size_t i = 0; i < table.rows.size(); ++i) add_row(table.rows[i], "td", std::ranges::count(table.marked, i) > 0);
  body_ += "</table></div>\n";
}

void Page::write(const std::filesystem::path& file, std::string_view title) const {
  write_atomically(file, html_page(title, body_));
}

std::string cache_cell(const Result& result) { return format_bytes(std::llround(result.mean(&Outcome::cache_bytes))); }

std::string format_change(const Interval& change, int decimals, double factor) {
  if (!change.is_bounded()) return fmt::format("{:+.{}f}", factor * change.mean, decimals);
  return fmt::format("{1:+.{0}f} ({2:+.{0}f} to {3:+.{0}f})", decimals, factor * change.mean, factor * change.low,
                     factor * change.high);
}

void add_interval(OrderedJson& line, const std::string& key, const Interval& interval) {
  line.update({{key, interval.mean}, {key + "_low", interval.low}, {key + "_high", interval.high}});
}

}  // namespace kvpress::detail
