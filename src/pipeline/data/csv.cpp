#include <set>

#include "core/fail.hpp"
#include "pipeline/data/records.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t max_columns = 10'000;

/// Reads RFC 4180 cells from text whose lines end in \n. The delimiter is the header's commonest of , ; and tab.
class CsvReader {
 public:
  CsvReader(std::string_view text, const std::string& source) : rest_(text), source_(source) {
    if (rest_.starts_with("sep=") && rest_.substr(4).find('\n') == 1) {  // A hint from Excel
      delimiter_ = rest_[4];
      advance(6);
      return;
    }
    const std::string_view header = trim_left(rest_).substr(0, trim_left(rest_).find('\n'));
    delimiter_ = std::ranges::max({',', ';', '\t'}, {}, [&](char c) { return std::ranges::count(header, c); });
  }

  const std::string& place() const { return place_; }

  /// Empty at the end. Rows of blank cells are skipped.
  std::vector<std::string> next_row() {
    while (!rest_.empty()) {
      place_ = fmt::format("{}, line {}", source_, line_);
      std::vector<std::string> cells;
      do {
        cells.push_back(cell());
        if (cells.size() > max_columns) fail("{}: a row has more than {} cells", place_, max_columns);
      } while (advance(1) == std::string_view(&delimiter_, 1));
      if (std::ranges::any_of(cells, [](const std::string& text) { return !trim(text).empty(); })) return cells;
    }
    return {};
  }

 private:
  std::string_view advance(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += std::ranges::count(taken, '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view up_to_cell_end() { return advance(rest_.find_first_of(std::string{delimiter_, '\n'})); }

  std::string cell() {
    const size_t start = rest_.find_first_not_of(' ');
    if (start == rest_.npos || rest_[start] != '"') return std::string(trim(up_to_cell_end()));
    advance(start + 1);
    std::string text;
    for (;; text += advance(1)) {
      const size_t quote = rest_.find('"');
      if (quote == rest_.npos) fail("{}: a quote is not closed; is the file cut short?", place_);
      text += advance(quote);
      advance(1);
      if (!rest_.starts_with('"')) break;
    }
    if (!trim(up_to_cell_end()).empty()) fail("{}: there is text after a closing quote", place_);
    return std::string(trim(text));
  }

  std::string_view rest_;
  const std::string& source_;
  std::string place_;
  char delimiter_ = ',';
  int64_t line_ = 1;
};

}  // namespace

std::vector<Record> parse_csv(std::string_view text, const std::string& source) {
  CsvReader reader(text, source);
  const std::vector<std::string> header = reader.next_row();
  std::set<std::string> seen;
  for (const std::string& name : header) {
    if (name.size() > 1024)
      fail("{}: a column's name is longer than 1,024 bytes; is the header missing?", reader.place());
    if (!name.empty() && !seen.insert(name).second) fail("{}: two columns are named {:?}", reader.place(), name);
  }
  // A spreadsheet may end some lines with empty cells.
  const size_t named =
      header.rend() - std::find_if(header.rbegin(), header.rend(), [](const auto& name) { return !name.empty(); });
  std::vector<Record> records;
  for (std::vector<std::string> cells; !(cells = reader.next_row()).empty();) {
    while (cells.size() > header.size() && cells.back().empty()) cells.pop_back();
    if (cells.size() < named || cells.size() > header.size()) {
      fail("{}: the row has {} cells, but the header has {}", reader.place(), cells.size(), named);
    }
    records.push_back({Json::object(), reader.place()});
    for (size_t i = 0; i < named; ++i) {
      if (!header[i].empty()) records.back().fields[header[i]] = std::move(cells[i]);
    }
  }
  return records;
}

}  // namespace kvpress::detail
