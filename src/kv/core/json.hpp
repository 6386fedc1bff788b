#pragma once

#include <cstdint>
#include <filesystem>
#include <kvpress/core/error.hpp>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace kvpress::detail {

using Json = nlohmann::json;
/// For output. Its objects keep their order, at the price of linear look-ups.
using OrderedJson = nlohmann::ordered_json;

constexpr int max_json_depth = 128;
constexpr int64_t max_ordered_keys = 512;

/// Errors name `source`.
Json parse_json(std::string_view text, std::string_view source);
/// The same for users' data, where a whole number beyond 64 bits becomes a string of its digits.
Json parse_data_json(std::string_view text, std::string_view source);
/// The same for JSON that is passed on. Keys keep their order, which makes wide objects slow, so each may have
/// `max_ordered_keys`. A whole number of more than 18 digits becomes a binary value that holds its text.
OrderedJson parse_ordered_json(std::string_view text, std::string_view source);
/// The value of `key` as it is written in `object`, which is valid JSON. Empty if there is none.
std::string_view member_as_written(std::string_view object, std::string_view key);
/// A file of at most 1 GiB that holds one object.
Json read_json(const std::filesystem::path& file);
/// One line, with invalid UTF-8 replaced.
std::string dump(const OrderedJson& value, int indent = -1);

/// What a Field throws.
class FieldError : public InputError {
 public:
  FieldError(const std::string& message, std::string path) : InputError(message), path_(std::move(path)) {}
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// A place in a document that outlives it. Asking for the wrong type gives an error that names the file and the path.
/// A null counts as absent.
class Field {
 public:
  Field(const Json& document, std::string source) : value_(&document), source_(std::move(source)) {}
  Field(Json&&, std::string) = delete;

  explicit operator bool() const { return value_ != nullptr && !value_->is_null(); }
  Field operator[](std::string_view key) const;
  /// This field if it is present, else `other`.
  Field otherwise(const Field& other) const { return *this || !other ? *this : other; }
  const Json& json() const;

  bool is_text() const { return *this && value_->is_string(); }
  bool is_list() const { return *this && value_->is_array(); }
  bool is_object() const { return *this && value_->is_object(); }

  const std::string& text() const;
  std::string text_or(std::string_view fallback) const { return *this ? text() : std::string(fallback); }
  int64_t integer(int64_t lowest, int64_t highest = std::numeric_limits<int32_t>::max()) const;
  double number() const;
  double positive() const;
  double positive_or(double fallback) const { return *this ? positive() : fallback; }
  bool flag_or(bool fallback) const;
  std::vector<Field> items() const;

  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  Field child(const Json* value, std::string path) const;

  const Json* value_;
  std::string source_;
  std::string path_;
};

}  // namespace kvpress::detail
