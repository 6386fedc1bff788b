#include "text/jinja/template.hpp"

#include <algorithm>

#include "text/jinja/expression.hpp"

namespace kvpress::jinja {
namespace {

constexpr size_t max_source_bytes = 1 << 20;

Statement print(Expression expression) {
  return [expression = std::move(expression)](Context& context) {
    const Value value = expression(context);
    context.charge(value.weight());
    context.output += value.str();
    return Flow::next;
  };
}

void bind_names(Context& context, const std::vector<std::string>& names, const Value& value) {
  if (names.size() > 1 && (!value.is_list() || value.length() != std::ssize(names))) {
    detail::fail("cannot unpack a value into {} names", names.size());
  }
  for (int64_t i = 0; i < std::ssize(names); ++i)
    context.scopes.back()[names[i]] = names.size() > 1 ? value.at(i) : value;
}

Value loop_variable(const Value::List& items, int64_t index) {
  const int64_t size = std::ssize(items);
  return Value::Map{{"index0", index},
                    {"index", index + 1},
                    {"first", index == 0},
                    {"last", index == size - 1},
                    {"length", size},
                    {"revindex", size - index},
                    {"revindex0", size - index - 1},
                    {"previtem", index > 0 ? items[index - 1] : Value()},
                    {"nextitem", index + 1 < size ? items[index + 1] : Value()}};
}

struct Loop {
  std::vector<std::string> names;
  Expression sequence;
  Expression filter;
  Statement body;
  Statement otherwise;

  Flow operator()(Context& context) const {
    const Value whole = sequence(context);
    context.charge(256 * whole.length() * std::ssize(names));
    Value::List items = whole.items();
    context.scopes.emplace_back();
    std::erase_if(items, [&](const Value& item) {
      bind_names(context, names, item);
      return filter && !filter(context).truth();
    });
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      context.scopes.back() = {{"loop", loop_variable(items, i)}};
      bind_names(context, names, items[i]);
      if (body(context) == Flow::leave_loop) break;
    }
    context.scopes.pop_back();
    return items.empty() && otherwise ? otherwise(context) : Flow::next;
  }
};

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(source) {}

  Statement whole() {
    Statement body = block();
    if (tokens_.peek().kind != Token::end) tokens_.refuse(fmt::format("{} closes nothing", tokens_.peek(1).spelling));
    return body;
  }

 private:
  bool at_block_end() const {
    const bool closes = tokens_.peek(1).spelling.starts_with("end") || tokens_.is("else", 1) || tokens_.is("elif", 1);
    return tokens_.peek().kind == Token::end || (tokens_.is("{%") && closes);
  }

  bool accept_tag(std::string_view name) { return tokens_.is(name, 1) && tokens_.accept("{%") && tokens_.accept(name); }

  void expect_end(std::string_view name) {
    if (!accept_tag(name)) tokens_.refuse(fmt::format("expected {}", name));
    tokens_.expect("%}");
  }

  Statement block() {
    if (++depth_ > max_depth) tokens_.refuse(fmt::format("blocks are nested deeper than {} levels", max_depth));
    std::vector<Statement> statements;
    while (!at_block_end()) statements.push_back(statement());
    --depth_;
    return [statements = std::move(statements)](Context& context) {
      context.charge(16 * std::ssize(statements));
      for (const Statement& statement : statements) {
        if (const Flow flow = statement(context); flow != Flow::next) return flow;
      }
      return Flow::next;
    };
  }

  Statement body() {
    tokens_.expect("%}");
    return block();
  }

  Statement statement() {
    if (tokens_.peek().kind == Token::text)
      return print([text = Value(tokens_.take().spelling)](Context&) { return text; });
    if (tokens_.accept("{{")) {
      Statement output = print(parse_expression(tokens_));
      tokens_.expect("}}");
      return output;
    }
    tokens_.expect("{%");
    const std::string tag = tokens_.take_name();
    if (tag == "if") return branches();
    if (tag == "for") return loop();
    if (tag == "set") return assignment();
    if (tag == "generation") {
      Statement inner = body();
      expect_end("endgeneration");
      return inner;
    }
    if (tag != "break" && tag != "continue") tokens_.refuse(fmt::format("the tag {:?} is not supported", tag));
    tokens_.expect("%}");
    return [flow = tag == "break" ? Flow::leave_loop : Flow::next_round](Context&) { return flow; };
  }

  Statement branches() {
    std::vector<std::pair<Expression, Statement>> cases;
    do {
      Expression condition = parse_expression(tokens_);
      cases.emplace_back(std::move(condition), body());
    } while (accept_tag("elif"));
    if (accept_tag("else")) cases.emplace_back(nullptr, body());
    expect_end("endif");
    return [cases = std::move(cases)](Context& context) {
      for (const auto& [condition, branch] : cases) {
        if (!condition || condition(context).truth()) return branch(context);
      }
      return Flow::next;
    };
  }

  std::vector<std::string> names() {
    std::vector<std::string> result{tokens_.take_name()};
    while (tokens_.accept(",")) result.push_back(tokens_.take_name());
    return result;
  }

  Statement loop() {
    Loop result{.names = names()};
    tokens_.expect("in");
    result.sequence = parse_expression(tokens_, false);
    if (tokens_.accept("if")) result.filter = parse_expression(tokens_);
    result.body = body();
    if (accept_tag("else")) result.otherwise = body();
    expect_end("endfor");
    return result;
  }

  Statement assignment() {
    std::vector<std::string> targets = names();
    const std::string attribute = tokens_.accept(".") ? tokens_.take_name() : "";
    tokens_.expect("=");
    Expression value = parse_expression(tokens_);
    tokens_.expect("%}");
    return [targets = std::move(targets), attribute, value = std::move(value)](Context& context) {
      if (attribute.empty()) {
        bind_names(context, targets, value(context));
      } else {
        context.find(targets[0]).assign(attribute, value(context));
      }
      return Flow::next;
    };
  }

  Tokens tokens_;
  int depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > max_source_bytes) detail::fail("the template is larger than 1 MiB");
  body_ = Parser(source).whole();
}

std::string Template::render(const Value::Map& variables) const {
  Context context{.work_left = (int64_t{1} << 27) + 512 * Value(variables).weight()};
  context.scopes.emplace_back(variables.begin(), variables.end());
  context.scopes.back()["strftime_now"] = true;  // Templates ask whether it is defined.
  try {
    body_(context);
  } catch (const InputError& error) {
    detail::fail("line {}: {}", context.line, error.what());
  }
  return std::move(context.output);
}

}  // namespace kvpress::jinja
