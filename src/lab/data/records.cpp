#include "data/records.hpp"

#include <fmt/ranges.h>

#include <kvpress/text/text_file.hpp>

#include "core/fail.hpp"
#include "data/decimal_marks.hpp"
#include "data/literals.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// Cuts JSON Lines, or an array, into its objects, so that each has a line number and is parsed alone.
class ObjectScanner {
 public:
  ObjectScanner(std::string_view text, const std::string& source) : rest_(text), source_(source) {}

  std::vector<Record> all() {
    std::vector<Record> records;
    if (!accept('[')) {
      while (skip_spaces()) records.push_back(object());
      return records;
    }
    while (!accept(']')) {
      records.push_back(object());
      if (!accept(',') && !rest_.starts_with(']')) fail("{}: expected ',' or ']'; is the file cut short?", place());
    }
    if (skip_spaces()) fail("{}: there is more after the array's end", place());
    return records;
  }

 private:
  std::string place() const { return fmt::format("{}, line {}", source_, line_); }

  void advance(size_t count) {
    line_ += std::ranges::count(rest_.substr(0, count), '\n');
    rest_.remove_prefix(std::min(count, rest_.size()));
  }

  /// False at the end. Files that were joined with `cat` may have a byte-order mark before any line.
  bool skip_spaces() {
    do {
      advance(rest_.starts_with("\xEF\xBB\xBF") ? 3 : 0);
      advance(rest_.size() - trim_left(rest_).size());
    } while (rest_.starts_with("\xEF\xBB\xBF"));
    return !rest_.empty();
  }

  bool accept(char symbol) {
    const bool found = skip_spaces() && rest_[0] == symbol;
    advance(found ? 1 : 0);
    return found;
  }

  Record object() {
    const std::string start = place();
    if (!rest_.starts_with('{'))
      fail("{}: expected a JSON object, but found {:?}", start,
           rest_.substr(0, std::min<size_t>(rest_.find('\n'), 30)));
    std::string text;
    bool in_string = false;
    size_t at = 0;
    for (int64_t depth = 0; at < rest_.size() && (at == 0 || depth > 0);) {
      const char c = rest_[at];
      if (in_string && c == '\n') break;
      if (const size_t length = in_string ? 0 : python_only_number(at)) {
        text += "null";
        at += length;
        continue;
      }
      in_string = in_string != (c == '"');
      depth += in_string ? 0 : c == '{' ? 1 : c == '}' ? -1 : 0;
      const std::string_view part = rest_.substr(at, in_string && c == '\\' ? 2 : 1);
      text += part;
      at += part.size();
    }
    advance(at);
    return {parse_data_json(text, start), start};
  }

  /// Python and pandas write these for missing numbers.
  size_t python_only_number(size_t at) const {
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (rest_.substr(at).starts_with(word)) return word.size();
    }
    return 0;
  }

  std::string_view rest_;
  const std::string& source_;
  int64_t line_ = 1;
};

bool is_blank(const Json& value) {
  return value.is_null() || (value.is_string() && trim(value.get_ref<const std::string&>()).empty());
}

/// In place, since the text may be most of the memory.
std::string with_plain_line_ends(std::string text) {
  size_t kept = 0;
  bool after_return = false;
  for (const char c : text) {
    if (c != '\n' || !after_return) text[kept++] = c == '\r' ? '\n' : c;
    after_return = c == '\r';
  }
  text.resize(kept);
  return text;
}

}  // namespace

std::string column_key(std::string_view name) {
  std::string key = fold_text(name);
  std::erase_if(key, [](char c) { return c == ' ' || c == '_' || c == '-' || c == '.'; });
  return key;
}

Field Record::find(std::initializer_list<std::string_view> names) const {
  const Field all(fields, place);
  for (const std::string_view name : names) {
    if (fields.contains(name) && !is_blank(fields.at(name))) return all[name];
    const std::string wanted = column_key(name);
    for (const auto& [key, value] : fields.items()) {
      if (column_key(key) == wanted && !is_blank(value)) return all[key];
    }
  }
  static const Json nothing;
  return Field(nothing, place)[*names.begin()];
}

std::string Record::text(std::initializer_list<std::string_view> names) const {
  const Field field = find(names);
  if (!field) fail("{}: the field {} is missing or empty", place, fmt::join(names.begin(), names.end(), " or "));
  return field.json().is_number() ? as_text(field.json()) : field.text();
}

std::vector<Record> parse_records(std::string_view text, const std::string& source) {
  if (contains(text, "\r")) return parse_records(with_plain_line_ends(std::string(text)), source);
  const std::string_view start = trim_left(text);
  if (start.starts_with("```")) fail("{} starts with a Markdown code fence; remove its lines of ```", source);
  const std::string extension = to_lower(std::filesystem::path(source).extension().string());
  const bool named_as_table = extension == ".csv" || extension == ".tsv";
  const bool is_json =
      extension.starts_with(".json") || (!named_as_table && (start.starts_with('{') || start.starts_with('[')));
  std::vector<Record> records = is_json ? ObjectScanner(text, source).all() : parse_csv(text, source);
  if (records.empty()) fail("{} has no rows", source);
  return records;
}

std::vector<Record> read_records(const std::filesystem::path& file, const std::string& encoding) {
  const std::string extension = to_lower(file.extension().string());
  if (extension == ".parquet") fail("{}: Parquet is not read; convert it to JSON Lines", file.string());
  if (extension == ".xlsx" || extension == ".xls") fail("{}: workbooks are not read; save it as CSV", file.string());
  std::vector<Record> records = parse_records(with_plain_line_ends(read_text_file(file, encoding)), file.string());
  settle_decimal_marks(records);
  return records;
}

std::string as_text(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::vector<std::string> as_texts(const Json& value) {
  if (value.is_string()) {
    const std::string_view text = trim(value.get_ref<const std::string&>());
    const std::optional<Json> list = parse_literal(text);
    const bool has_strings = text.find_first_of("'\"") != text.npos;
    if (list && list->is_array() && (list->size() < 2 || (has_strings && !text.starts_with('('))))
      return as_texts(*list);
  }
  std::vector<std::string> texts;
  for (const Json& item : value.is_array() ? value : Json::array({value})) {
    if (!is_blank(item)) texts.push_back(as_text(item));
  }
  return texts;
}

}  // namespace kvpress::detail
