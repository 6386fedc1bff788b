#pragma once

#include <filesystem>
#include <initializer_list>

#include "core/json.hpp"

namespace kvpress::detail {

/// One entry of a data file: a line of JSON Lines or CSV, or an item of a JSON array.
struct Record {
  Json fields;
  std::string place;      ///< "file, line 7"
  char separator = '\0';  ///< Of the cells, if it comes from a table

  /// The first of `names` that is there and not blank, by its column_key(). Else an absent field.
  Field find(std::initializer_list<std::string_view> names) const;
  /// Like find(), but it must be there, and be text or a number.
  std::string text(std::initializer_list<std::string_view> names) const;
  std::string text_or_empty(std::initializer_list<std::string_view> names) const {
    return find(names) ? text(names) : "";
  }
};

/// What all spellings of a name share, such as `Max New Tokens`, `max_new_tokens` and `maxNewTokens`.
std::string column_key(std::string_view name);

/// JSON Lines, a JSON array, or CSV with a header, told apart by their content. There must be at least one record.
/// References come back with decimal points. `encoding` is as for read_text_file().
std::vector<Record> read_records(const std::filesystem::path& file, const std::string& encoding = "");
std::vector<Record> parse_records(std::string_view text, const std::string& source);
std::vector<Record> parse_csv(std::string_view text, const std::string& source);

/// Text as it is, and any other value as JSON.
std::string as_text(const Json& value);
/// A list's items, those of a list that is written as text, or else the value alone; none of them is blank. Text that
/// may be one mathematical or medical value stays whole: "[0, 3]", "(1, 2)" and "('4 weeks', '3 days')".
std::vector<std::string> as_texts(const Json& value);

}  // namespace kvpress::detail
