#pragma once

#include <array>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "core/fail.hpp"
#include "text/jinja/value.hpp"

namespace kvpress::jinja {

using Variables = std::map<std::string, Value, std::less<>>;

/// The variables of the template, of one round of a loop, or of one call of a macro.
struct Scope {
  const Scope* outer = nullptr;
  Variables variables;
};

/// What one item of a list costs, in the units of Context::work_left.
constexpr int64_t item_cost = 64;

/// The state of one rendering.
struct Context {
  Scope* scope = nullptr;
  std::string output;
  int64_t work_left = 0;  ///< Roughly in bytes touched. It bounds the time and memory of a hostile template.
  int stack_depth = 0;    ///< Roughly in calls.
  int line = 1;

  void charge(int64_t work);
  /// Value::items(), paid for.
  Value::List items_of(const Value& value);
  Value find(std::string_view name);
};

/// A new scope inside `outer`, which is the current one while this object lives.
class EnteredScope {
 public:
  EnteredScope(Context& context, const Scope* outer);
  explicit EnteredScope(Context& context) : EnteredScope(context, context.scope) {}
  EnteredScope(const EnteredScope&) = delete;
  EnteredScope& operator=(const EnteredScope&) = delete;
  ~EnteredScope() { context_.scope = previous_; }

 private:
  Context& context_;
  Scope* previous_;
  Scope scope_;
};

/// Counts calls while it lives, so that recursive macros cannot overflow the stack.
class StackUse {
 public:
  StackUse(Context& context, int calls);
  StackUse(const StackUse&) = delete;
  StackUse& operator=(const StackUse&) = delete;
  ~StackUse() { context_.stack_depth -= calls_; }

 private:
  Context& context_;
  int calls_;
};

struct Arguments {
  Value::List positional;
  Variables named;

  /// The values for these parameters, undefined where left out. Any other argument is refused, never ignored.
  template <class... Names>
  std::array<Value, sizeof...(Names)> bind(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind_into(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
  /// Without the first `count` positional ones.
  Arguments after(size_t count) const;

 private:
  void bind_into(std::span<const std::string_view> names, std::span<Value> values) const;
};

/// A value with behaviour of its own: a namespace, a loop or a function.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value attribute(Context& context, const std::string& name);
  virtual void assign(const std::string& name, const Value& value);
  virtual Value call(Context& context, const Arguments& arguments);
};

using Function = std::function<Value(Context&, const Arguments&)>;
Value make_function(Function function);

using Expression = std::function<Value(Context&)>;

}  // namespace kvpress::jinja
