#include "pipeline/data/records.hpp"

#include <fmt/ranges.h>

#include <kvpress/text/text_file.hpp>

#include "core/fail.hpp"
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
    if (!rest_.starts_with('{')) fail("{}: expected a JSON object", start);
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
    return {parse_json(text, start), start};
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

}  // namespace

Field Record::find(std::initializer_list<std::string_view> names) const {
  const Field all(fields, place);
  for (const std::string_view name : names) {
    if (fields.contains(name) && !is_blank(fields.at(name))) return all[name];
    for (const auto& [key, value] : fields.items()) {
      if (to_lower(trim(key)) == to_lower(name) && !is_blank(value)) return all[key];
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
  const std::string lines = replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n");
  const std::string_view start = trim_left(lines);
  const std::string extension = to_lower(std::filesystem::path(source).extension().string());
  const bool is_json = extension.starts_with(".json") || (extension != ".csv" && start.find_first_of("{[") == 0);
  std::vector<Record> records = is_json ? ObjectScanner(lines, source).all() : parse_csv(lines, source);
  if (records.empty()) fail("{} has no rows", source);
  return records;
}

std::vector<Record> read_records(const std::filesystem::path& file) {
  if (file.extension() == ".parquet") fail("{}: Parquet is not read; convert it to JSON Lines", file.string());
  return parse_records(read_text_file(file), file.string());
}

std::string as_text(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::vector<std::string> as_texts(const Json& value) {
  std::vector<std::string> texts;
  if (value.is_array()) {
    for (const Json& item : value) texts.push_back(as_text(item));
    return texts;
  }
  const std::string text = as_text(value);
  if ((text.starts_with("[\"") || text.starts_with("['")) && text.ends_with(']') &&
      std::ranges::count(text, '[') < max_json_depth) {
    const Json list =
        Json::parse(text[1] == '"' ? text : replace_all(text, "'", "\""), nullptr, /*allow_exceptions=*/false);
    if (list.is_array()) return as_texts(list);
  }
  return {text};
}

}  // namespace kvpress::detail
