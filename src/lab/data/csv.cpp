#include <optional>
#include <set>

#include "core/fail.hpp"
#include "data/records.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t max_columns = 10'000;
constexpr int max_title_lines = 32;

std::string_view opening_line(std::string_view text) { return text.substr(0, text.find('\n')); }

char commonest_delimiter(std::string_view line) {
  return std::ranges::max({',', ';', '\t'}, {}, [&](char c) { return std::ranges::count(line, c); });
}

int64_t count_known_columns(std::string_view line, char delimiter) {
  static const std::set<std::string> known{
      "problem", "question", "questioncontent", "prompt",           "context", "input",
      "text",    "think",    "answer",          "answers",          "gt",      "outputs",
      "label",   "options",  "patientnote",     "groundtruthanswer"};
  std::set<std::string> found;
  while (!line.empty()) {
    const std::string_view cell = line.substr(0, line.find(delimiter));
    line.remove_prefix(std::min(cell.size() + 1, line.size()));
    const std::string key = column_key(replace_all(cell.substr(0, 64), "\"", ""));
    if (known.contains(key)) found.insert(key);
  }
  return std::ssize(found);
}

/// Where the header starts. A title or notes may stand above it, so it is the line that names the most known columns.
size_t find_header(std::string_view text, std::optional<char> delimiter) {
  size_t header = 0;
  int64_t most = 0;
  size_t at = 0;
  for (int lines = 0; lines <= max_title_lines && at < text.size(); ++lines) {
    const std::string_view line = opening_line(text.substr(at));
    if (const int64_t count = count_known_columns(line, delimiter.value_or(commonest_delimiter(line))); count > most) {
      header = at;
      most = count;
    }
    // The next lines may be inside a cell, which can quote another table.
    if (most > 0 && std::ranges::count(line, '"') % 2 == 1) break;
    at += line.size() + 1;
  }
  return header;
}

bool holds_totals(const std::vector<std::string>& cells) {
  const auto has_words = [](const std::string& cell) { return cell.find_first_not_of("0123456789.,+- ") != cell.npos; };
  const auto label = std::ranges::find_if(cells, has_words);
  if (cells.size() < 2 || label == cells.end() || std::any_of(label + 1, cells.end(), has_words)) return false;
  const std::string key = column_key(*label);
  return key == "total" || key == "totals" || key == "grandtotal";
}

/// Reads RFC 4180 cells, from the header on, of text whose lines end in \n. The delimiter is the header's commonest of
/// , ; and tab.
class CsvReader {
 public:
  CsvReader(std::string_view text, const std::string& source) : rest_(text), source_(source) {
    std::optional<char> hinted;  // By Excel
    if (rest_.starts_with("sep=") && rest_.substr(4).find('\n') == 1) hinted = advance(6)[4];
    advance(find_header(rest_, hinted));
    delimiter_ = hinted.value_or(commonest_delimiter(opening_line(trim_left(rest_))));
  }

  char delimiter() const { return delimiter_; }
  const std::string& place() const { return place_; }

  /// Empty at the end. Rows of blank cells are skipped.
  std::vector<std::string> next_cells() {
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
  const std::vector<std::string> header = reader.next_cells();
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
  bool ends_with_totals = false;
  for (std::vector<std::string> cells; !(cells = reader.next_cells()).empty();) {
    if (cells == header && named > 1) continue;  // Files that were joined with `cat` repeat it.
    ends_with_totals = holds_totals(cells);
    while (cells.size() > header.size() && cells.back().empty()) cells.pop_back();
    if (cells.size() < named || cells.size() > header.size()) {
      fail("{}: the row has {} cells, but the header has {}{}", reader.place(), cells.size(), named,
           cells.size() > named ? "; a cell that holds the separator needs quotes" : "");
    }
    records.push_back({Json::object(), reader.place(), reader.delimiter()});
    for (size_t i = 0; i < named; ++i) {
      if (!header[i].empty()) records.back().fields[header[i]] = std::move(cells[i]);
    }
  }
  if (ends_with_totals) fail("{}: the last row holds totals; remove it", records.back().place);
  return records;
}

}  // namespace kvpress::detail
