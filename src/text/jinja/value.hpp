#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kvpress::jinja {

/// The limit on the nesting of values, expressions and blocks.
constexpr int max_depth = 200;

/// A template's value, with Python's rules. Copies share their contents.
class Value {
 public:
  using List = std::vector<Value>;
  using Map = std::vector<std::pair<std::string, Value>>;

  Value() = default;  ///< Undefined
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool flag) : data_(flag) {}
  Value(int64_t integer) : data_(integer) {}
  Value(std::string text) : data_(std::make_shared<const std::string>(std::move(text))) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items);
  Value(Map entries);
  static Value make_namespace(Map entries);

  bool is_defined() const { return data_.index() != 0; }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(data_); }
  bool is_flag() const { return std::holds_alternative<bool>(data_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(data_); }
  bool is_text() const { return std::holds_alternative<std::shared_ptr<const std::string>>(data_); }
  bool is_list() const { return std::holds_alternative<std::shared_ptr<const List>>(data_); }
  bool is_map() const { return std::holds_alternative<std::shared_ptr<Map>>(data_); }

  int64_t integer() const;
  const std::string& text() const;
  const Map& map() const;
  /// What a loop visits: a list's items, a map's keys or a string's characters.
  List items() const;
  int64_t length() const;
  /// Bytes and items in all, counting shared parts each time: what it costs to print or compare this value.
  int64_t weight() const;

  /// Undefined where there is no such key or index.
  Value at(const Value& key) const;
  void assign(const std::string& attribute, const Value& value) const;

  bool truth() const;
  std::string str() const;
  std::string json(int64_t indent = -1, int64_t level = 0) const;
  bool operator==(const Value& other) const;

 private:
  [[noreturn]] void refuse(std::string_view expected) const;
  void account_for(const Value& member);
  const List& list() const { return *std::get<std::shared_ptr<const List>>(data_); }
  std::string repr() const;

  std::variant<std::monostate, std::nullptr_t, bool, int64_t, std::shared_ptr<const std::string>,
               std::shared_ptr<const List>, std::shared_ptr<Map>>
      data_;
  int depth_ = 0;
  int64_t members_weight_ = 0;
  bool is_namespace_ = false;
};

}  // namespace kvpress::jinja
