#include "text/jinja/context.hpp"

#include <algorithm>

namespace kvpress::jinja {
namespace {

using detail::fail;

/// Room for the deepest blocks around the longest expression, or for some 200 calls of a small macro.
constexpr int max_stack_depth = 16 * max_depth;

class FunctionObject : public Object {
 public:
  explicit FunctionObject(Function function) : function_(std::move(function)) {}
  Value call(Context& context, const Arguments& arguments) override { return function_(context, arguments); }

 private:
  Function function_;
};

}  // namespace

void Context::charge(int64_t work) {
  work_left -= work;
  if (work_left < 0) fail("the template does far more work than its input explains");
}

Value::List Context::items_of(const Value& value) {
  charge(item_cost * value.length());
  return value.items();
}

Value Context::find(std::string_view name) {
  for (const Scope* current = scope; current != nullptr; current = current->outer) {
    charge(1 + std::ssize(name));
    if (const auto found = current->variables.find(name); found != current->variables.end()) return found->second;
  }
  return {};
}

EnteredScope::EnteredScope(Context& context, const Scope* outer)
    : context_(context), previous_(context.scope), scope_{.outer = outer} {
  context.charge(item_cost);
  context.scope = &scope_;
}

StackUse::StackUse(Context& context, int calls) : context_(context), calls_(calls) {
  if (context.stack_depth + calls > max_stack_depth) fail("macros or loops are nested too deeply");
  context.stack_depth += calls;
}

void Arguments::bind_into(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) fail("only {} arguments are supported here", names.size());
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : named) {
    const auto place = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
    if (place == names.size()) fail("the argument {:?} is not supported", name);
    if (place < positional.size()) fail("the argument {:?} is given twice", name);
    values[place] = value;
  }
}

Arguments Arguments::after(size_t count) const {
  if (positional.size() < count) fail("an argument is missing");
  return {{positional.begin() + static_cast<std::ptrdiff_t>(count), positional.end()}, named};
}

Value Object::attribute(Context&, const std::string& name) { fail("a function has no attribute {:?}", name); }
void Object::assign(const std::string&, const Value&) { fail("only a namespace's attributes can be set"); }
Value Object::call(Context&, const Arguments&) { fail("a namespace or a loop cannot be called"); }

Value make_function(Function function) { return {std::make_shared<FunctionObject>(std::move(function))}; }

}  // namespace kvpress::jinja
