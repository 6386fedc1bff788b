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

class Object;

/// A template's value, with Python's rules. Copies share their contents.
class Value {
 public:
  using List = std::vector<Value>;
  using Entries = std::vector<std::pair<Value, Value>>;

  /// Python's types that hold the same data, but print, compare or behave differently.
  enum class Flavor {
    plain,
    markup,  ///< A string from `safe` or `escape`. It escapes the HTML in what is added to it.
    tuple,
    range,
    view,       ///< A mapping's keys(), values() or items().
    generator,  ///< What `select` and `map` give. It is true even when empty, and can be read once.
  };

  /// A whole number from outside that may not fit 64 bits. It prints in full, and otherwise counts as a float.
  struct Digits {
    std::string text;
  };

  Value() = default;  ///< Undefined
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool flag) : data_(flag) {}
  Value(int64_t integer) : data_(integer) {}
  Value(double real) : data_(real) {}
  Value(Digits digits) : data_(std::make_shared<const Digits>(std::move(digits))) {}
  Value(std::string text, Flavor flavor = Flavor::plain);
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Flavor flavor = Flavor::plain);
  /// A key that comes twice keeps its first place and its last value.
  Value(const Entries& entries);
  Value(std::shared_ptr<Object> object) : data_(std::move(object)) {}

  bool is_defined() const { return !holds<std::monostate>(); }
  bool is_none() const { return holds<std::nullptr_t>(); }
  bool is_given() const { return is_defined() && !is_none(); }
  bool is_flag() const { return holds<bool>(); }
  bool is_integer() const { return holds<int64_t>() || is_flag(); }
  bool is_digits() const { return holds<std::shared_ptr<const Digits>>(); }
  bool is_real() const { return holds<double>() || is_digits(); }
  bool is_number() const { return is_integer() || is_real(); }
  bool is_text() const { return holds<std::shared_ptr<const std::string>>(); }
  bool is_sequence() const { return holds<std::shared_ptr<const Sequence>>(); }
  /// A sequence that has indices.
  bool is_list() const { return is_sequence() && flavor_ != Flavor::view && flavor_ != Flavor::generator; }
  bool is_map() const { return holds<std::shared_ptr<const Mapping>>(); }
  bool is_object() const { return holds<std::shared_ptr<Object>>(); }
  Flavor flavor() const { return flavor_; }

  int64_t integer() const;
  double real() const;
  const std::string& digits() const { return std::get<std::shared_ptr<const Digits>>(data_)->text; }
  const std::string& text() const;
  const List& list() const;
  const Entries& entries() const;
  Object& object() const;

  /// What a loop visits: a sequence's items, a mapping's keys or a string's characters.
  List items() const;
  int64_t length() const;
  /// A mapping's value, or null.
  const Value* find(const Value& key) const;
  /// Bytes and items in all, counting shared parts each time: what it costs to print or compare this value.
  int64_t weight() const;

  bool truth() const;
  bool operator==(const Value& other) const;

  /// Throws for a namespace, a loop or a function. Keeping these out of other values rules out cycles, and keeps each
  /// within the life of the scope that it refers to.
  void require_storable() const;
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  struct Sequence;
  struct Mapping;

  template <class Type>
  bool holds() const {
    return std::holds_alternative<Type>(data_);
  }
  const Sequence& sequence() const { return *std::get<std::shared_ptr<const Sequence>>(data_); }
  const Mapping& mapping() const;
  void account_for(const Value& member);

  std::variant<std::monostate, std::nullptr_t, bool, int64_t, double, std::shared_ptr<const Digits>,
               std::shared_ptr<const std::string>, std::shared_ptr<const Sequence>, std::shared_ptr<const Mapping>,
               std::shared_ptr<Object>>
      data_;
  Flavor flavor_ = Flavor::plain;
  int depth_ = 0;
  int64_t members_weight_ = 0;
};

}  // namespace kvpress::jinja
