#include "text/jinja/statements.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;

/// The variable `loop`. As in Jinja, the filter sees an item only when it is needed, since the loop's body may change
/// what the filter reads.
class LoopState : public Object {
 public:
  LoopState(const Loop& loop, const Scope* outer, Value::List candidates)
      : loop_(loop), outer_(outer), candidates_(std::move(candidates)) {}

  bool advance(Context& context) { return has_item(context, ++index_); }
  Value item() const { return items_[index_]; }

  Value attribute(Context& context, const std::string& name) override {
    if (name == "index0") return index_;
    if (name == "index") return index_ + 1;
    if (name == "first") return index_ == 0;
    if (name == "last") return !has_item(context, index_ + 1);
    if (name == "previtem") return index_ > 0 ? items_[index_ - 1] : Value();
    if (name == "nextitem") return has_item(context, index_ + 1) ? items_[index_ + 1] : Value();
    if (name == "length") return length(context);
    if (name == "revindex") return length(context) - index_;
    if (name == "revindex0") return length(context) - index_ - 1;
    if (name == "depth") return int64_t{1};
    if (name == "depth0") return int64_t{0};
    if (name == "cycle") return make_function([this](Context&, const Arguments& values) { return cycle(values); });
    if (name == "changed") {
      return make_function([this](Context& now, const Arguments& values) { return changed(now, values); });
    }
    return {};
  }

 private:
  bool has_item(Context& context, int64_t index) {
    while (index >= std::ssize(items_) && examined_ < candidates_.size()) {
      const Value& candidate = candidates_[examined_++];
      if (passes(context, candidate)) items_.push_back(candidate);
    }
    return index < std::ssize(items_);
  }

  bool passes(Context& context, const Value& candidate) const {
    if (!loop_.filter) return true;
    const StackUse use(context, 4);
    const EnteredScope scope(context, outer_);
    loop_.target.assign(context, candidate);
    return loop_.filter(context).truth();
  }

  int64_t length(Context& context) {
    has_item(context, std::ssize(candidates_));
    return std::ssize(items_);
  }

  Value cycle(const Arguments& values) const {
    if (values.positional.empty()) fail("loop.cycle() needs values");
    return values.positional[index_ % std::ssize(values.positional)];
  }

  bool changed(Context& context, const Arguments& values) {
    const Value current(values.positional);
    context.charge(current.weight());
    const bool differs = current != last_compared_;
    last_compared_ = current;
    return differs;
  }

  const Loop& loop_;
  const Scope* outer_;
  Value::List candidates_;
  size_t examined_ = 0;
  Value::List items_;  ///< The candidates that have passed the filter so far.
  int64_t index_ = -1;
  Value last_compared_;
};

void bind_parameters(Context& context, const Macro& macro, Arguments arguments) {
  Variables& variables = context.scope->variables;
  std::vector<const Macro::Parameter*> left_out;
  for (size_t i = 0; i < macro.parameters.size(); ++i) {
    const std::string& name = macro.parameters[i].name;
    context.charge(item_cost + std::ssize(name));
    if (i < arguments.positional.size()) {
      variables[name] = arguments.positional[i];
    } else if (const auto named = arguments.named.extract(name)) {
      variables[name] = named.mapped();
    } else {
      variables[name] = Value();
      left_out.push_back(&macro.parameters[i]);
    }
  }
  const Arguments rest = arguments.after(std::min(macro.parameters.size(), arguments.positional.size()));
  if (macro.takes_varargs) {
    variables["varargs"] = Value(rest.positional, Value::Flavor::tuple);
  } else if (!rest.positional.empty()) {
    fail("the macro {} takes at most {} arguments", macro.name, macro.parameters.size());
  }
  if (macro.takes_kwargs) {
    variables["kwargs"] = Value::Entries(rest.named.begin(), rest.named.end());
  } else if (!rest.named.empty()) {
    fail("the macro {} takes no further argument {:?}", macro.name, rest.named.begin()->first);
  }
  // Last, since a default may use the other parameters.
  for (const Macro::Parameter* const parameter : left_out) {
    if (parameter->fallback) variables[parameter->name] = parameter->fallback(context);
  }
}

}  // namespace

void Target::assign(Context& context, const Value& value) const {
  context.charge(item_cost + std::ssize(name) + std::ssize(attribute));
  if (!attribute.empty()) {
    context.find(name).object().assign(attribute, value);
  } else if (parts.empty()) {
    context.scope->variables[name] = value;
  } else {
    const Value::List items = context.items_of(value);
    if (items.size() != parts.size()) fail("cannot unpack {} values into {} names", items.size(), parts.size());
    for (size_t i = 0; i < parts.size(); ++i) parts[i].assign(context, items[i]);
  }
}

Flow capture(Context& context, const Statement& body, std::string& text) {
  const size_t start = context.output.size();
  const Flow flow = body(context);
  text = context.output.substr(start);
  context.output.resize(start);
  context.charge(std::ssize(text));
  return flow;
}

Flow Loop::operator()(Context& context) const {
  const auto state = std::make_shared<LoopState>(*this, context.scope, context.items_of(sequence(context)));
  bool finished_a_round = false;
  while (state->advance(context)) {
    const EnteredScope scope(context);
    context.scope->variables.emplace("loop", Value(state));
    target.assign(context, state->item());
    const Flow flow = body(context);
    if (flow == Flow::leave_loop) break;
    finished_a_round = finished_a_round || flow == Flow::next;
  }
  if (finished_a_round || !otherwise) return Flow::next;
  const EnteredScope scope(context);
  return otherwise(context);
}

Flow Macro::operator()(Context& context) const {
  context.charge(item_cost + std::ssize(name));
  // A macro sees the scope that defines it, and not its caller's.
  context.scope->variables[name] =
      make_function([this, home = context.scope](Context& now, const Arguments& arguments) {
        const StackUse use(now, 4);
        const EnteredScope scope(now, home);
        bind_parameters(now, *this, arguments);
        std::string text;
        capture(now, body, text);
        return Value(std::move(text));
      });
  return Flow::next;
}

}  // namespace kvpress::jinja
