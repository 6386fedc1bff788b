#include "core/json.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/files.hpp"

namespace kvpress::detail {
namespace {

/// Calls `visit` with the offset of each byte of `text` that is no part of a string.
void outside_strings(std::string_view text, const auto& visit) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += text[i] == '\\' ? 1 : 0;
    } else {
      visit(i);
    }
  }
}

// The parser itself does not recurse, but copying and printing a value do.
void check_shape(std::string_view text, std::string_view source, int64_t most_keys) {
  std::vector<int64_t> keys_by_level;
  outside_strings(text, [&](size_t at) {
    const char c = text[at];
    if (c == '[' || c == '{') {
      keys_by_level.push_back(0);
      if (keys_by_level.size() > max_json_depth)
        fail("{}: JSON is nested deeper than {} levels", source, max_json_depth);
    } else if (keys_by_level.empty()) {
      return;
    } else if (c == ']' || c == '}') {
      keys_by_level.pop_back();
    } else if (c == ':' && ++keys_by_level.back() > most_keys) {
      fail("{}: a JSON object has more than {} keys", source, most_keys);
    }
  });
}

/// The parser would round long whole numbers. So they are taken out, and it sees numbers that only they could be.
class LongIntegers {
 public:
  std::string take_out_of(std::string_view text) {
    std::string rest(text);
    size_t end = 0;
    outside_strings(text, [&](size_t at) {
      if (at < end || (text[at] != '-' && (text[at] < '0' || text[at] > '9'))) return;
      end = std::min(text.find_first_not_of("0123456789+-.eE", at), text.size());
      const std::string_view number = text.substr(at, end - at);
      const std::string_view digits = number.substr(number[0] == '-' ? 1 : 0);
      if (digits.size() <= 18 || digits[0] == '0' || digits.find_first_of("+-.eE") != digits.npos) return;
      rest.replace(at, number.size(), fmt::format("{:<{}}", first_stand_in + taken_.size(), number.size()));
      taken_.push_back(number);
    });
    return rest;
  }

  /// As what `value_of` makes of their texts.
  template <class Document>
  void put_back(Document& value, Document (*value_of)(std::string_view)) const {
    if (value.is_structured()) {
      for (Document& member : value) put_back(member, value_of);
    } else if (value.is_number_unsigned() && value.template get<uint64_t>() >= first_stand_in) {
      value = value_of(taken_.at(value.template get<uint64_t>() - first_stand_in));
    }
  }

 private:
  static constexpr uint64_t first_stand_in = 1'000'000'000'000'000'000;

  std::vector<std::string_view> taken_;
};

template <class Document>
Document parse_document(std::string_view text, std::string_view source, int64_t most_keys) {
  // The parser would take a NUL for the end, and drop the rest in silence.
  if (const size_t nul = text.find('\0'); nul != text.npos) fail("{}: invalid JSON: byte {} is NUL", source, nul);
  check_shape(text, source, most_keys);
  try {
    return Document::parse(text);
  } catch (const Json::exception& error) {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    fail("{}: invalid JSON: {}", source, reason.substr(0, std::min<size_t>(reason.find("; last read"), 200)));
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  return parse_document<Json>(text, source, std::numeric_limits<int64_t>::max());
}

OrderedJson parse_ordered_json(std::string_view text, std::string_view source) {
  LongIntegers numbers;
  auto document = parse_document<OrderedJson>(numbers.take_out_of(text), source, max_ordered_keys);
  numbers.put_back<OrderedJson>(document, [](std::string_view number) -> OrderedJson {
    return OrderedJson::binary({number.begin(), number.end()});
  });
  return document;
}

Json parse_data_json(std::string_view text, std::string_view source) {
  LongIntegers numbers;
  Json document = parse_json(numbers.take_out_of(text), source);
  numbers.put_back<Json>(document, [](std::string_view number) -> Json {
    const Json parsed = Json::parse(number, nullptr, /*allow_exceptions=*/false);
    return parsed.is_number_integer() ? parsed : Json(number);
  });
  return document;
}

std::string_view member_as_written(std::string_view object, std::string_view key) {
  std::string_view found;
  int depth = 0;
  size_t start = 0;  // Of the key or the value that is being passed
  bool is_wanted = false;
  outside_strings(object, [&](size_t at) {
    const char c = object[at];
    if (depth == 1 && (c == ':' || c == ',' || c == '}')) {
      const std::string_view passed = object.substr(start, at - start);
      if (is_wanted) found = passed;
      is_wanted = c == ':' && Json::parse(passed).get_ref<const std::string&>() == key;
      start = at + 1;
    }
    if ((c == '{' || c == '[') && ++depth == 1) start = at + 1;
    if (c == '}' || c == ']') --depth;
  });
  return found;
}

Json read_json(const std::filesystem::path& file) {
  Json document = parse_json(read_bytes(file, int64_t{1} << 30), file.string());
  if (!document.is_object()) fail("{}: expected a JSON object, but found {}", file.string(), document.type_name());
  return document;
}

std::string dump(const OrderedJson& value, int indent) {
  return value.dump(indent, ' ', false, OrderedJson::error_handler_t::replace);
}

Field Field::child(const Json* value, std::string path) const {
  Field field = *this;
  field.value_ = value;
  field.path_ = std::move(path);
  return field;
}

Field Field::operator[](std::string_view key) const {
  if (*this && !is_object()) refuse("must be an object");
  const Json* const value = *this && value_->contains(key) ? &value_->at(key) : nullptr;
  return child(value, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key));
}

const Json& Field::json() const {
  if (!*this) refuse("is missing");
  return *value_;
}

const std::string& Field::text() const {
  if (!json().is_string()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

int64_t Field::integer(int64_t lowest, int64_t highest) const {
  const double value = json().is_number() ? value_->get<double>() : NAN;
  if (!(value >= static_cast<double>(lowest) && value <= static_cast<double>(highest) && value == std::floor(value))) {
    refuse(fmt::format("must be a whole number from {} to {}", lowest, highest));
  }
  return value_->get<int64_t>();
}

double Field::number() const {
  if (!json().is_number() || !std::isfinite(value_->get<double>())) refuse("must be a number");
  return value_->get<double>();
}

double Field::positive() const {
  if (!(number() > 0)) refuse("must be above 0");
  return number();
}

bool Field::flag_or(bool fallback) const {
  if (*this && !value_->is_boolean()) refuse("must be true or false");
  return *this ? value_->get<bool>() : fallback;
}

std::vector<Field> Field::items() const {
  if (!json().is_array()) refuse("must be a list");
  std::vector<Field> fields;
  for (const Json& item : *value_) fields.push_back(child(&item, fmt::format("{}[{}]", path_, fields.size())));
  return fields;
}

void Field::refuse(std::string_view reason) const {
  throw FieldError(fmt::format("{}: {} {}", source_, path_.empty() ? "the value" : path_, reason), path_);
}

}  // namespace kvpress::detail
