#include "text/jinja/template.hpp"

#include <algorithm>

#include "text/jinja/builtins.hpp"
#include "text/jinja/expression.hpp"
#include "text/jinja/format.hpp"

namespace kvpress::jinja {
namespace {

constexpr size_t max_source_bytes = 1 << 20;

void print(Context& context, const Value& value) {
  context.charge(value.weight());
  context.output += to_text(value);
}

Statement printing(Expression expression) {
  return [expression = std::move(expression)](Context& context) {
    print(context, expression(context));
    return Flow::next;
  };
}

Statement scoped(Statement body) {
  return [body = std::move(body)](Context& context) {
    const EnteredScope scope(context);
    return body(context);
  };
}

/// The body of a block `set` or a `filter`, and the filters that its text goes through.
struct FilteredBlock {
  static constexpr const char* input = "the block's text";  ///< No template can spell this variable's name.
  Expression filters;                                       ///< Or empty
  Statement body;

  /// Calls `use` with the result, unless the body has left a loop.
  Flow run(Context& context, const auto& use) const {
    Value result;
    {
      const EnteredScope scope(context);
      std::string text;
      if (const Flow flow = capture(context, body, text); flow != Flow::next) return flow;
      result = std::move(text);
      context.scope->variables[input] = result;
      if (filters) result = filters(context);
    }
    use(result);
    return Flow::next;
  }
};

class TemplateParser {
 public:
  explicit TemplateParser(std::string_view source) : tokens_(source) {}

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

  void go_deeper() {
    if (++depth_ > max_depth) tokens_.refuse(fmt::format("blocks are nested deeper than {} levels", max_depth));
  }

  Statement block() {
    go_deeper();
    std::vector<Statement> statements;
    while (!at_block_end()) statements.push_back(statement());
    --depth_;
    return [statements = std::move(statements)](Context& context) {
      const StackUse use(context, 2);
      context.charge(16 * std::ssize(statements));
      for (const Statement& statement : statements) {
        if (const Flow flow = statement(context); flow != Flow::next) return flow;
      }
      return Flow::next;
    };
  }

  Statement body() {
    tokens_.accept(":");  // As in Python.
    tokens_.expect("%}");
    return block();
  }

  Statement body_until(std::string_view end) {
    Statement inner = body();
    expect_end(end);
    return inner;
  }

  Statement statement() {
    if (tokens_.peek().kind == Token::text)
      return printing([text = Value(tokens_.take().spelling)](Context&) { return text; });
    if (tokens_.accept("{{")) {
      Statement output = printing(parse_tuple(tokens_));
      tokens_.expect("}}");
      return output;
    }
    tokens_.expect("{%");
    const std::string tag = tokens_.take_name();
    if (tag == "if") return branches();
    if (tag == "for") return loop();
    if (tag == "set") return assignment();
    if (tag == "macro") return macro();
    if (tag == "filter") return filter();
    if (tag == "with") return with();
    if (tag == "generation") return scoped(body_until("endgeneration"));
    if (tag != "break" && tag != "continue") tokens_.refuse(fmt::format("the tag {:?} is not supported", tag));
    if (loops_ == 0) tokens_.refuse(fmt::format("{} is outside a loop", tag));
    tokens_.expect("%}");
    return [flow = tag == "break" ? Flow::leave_loop : Flow::next_round](Context&) { return flow; };
  }

  Statement branches() {
    std::vector<std::pair<Expression, Statement>> cases;
    do {
      Expression condition = parse_tuple(tokens_);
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

  Target single_target() {
    if (!tokens_.accept("(")) {
      Target result{.name = tokens_.take_name()};
      if (tokens_.accept(".")) result.attribute = tokens_.take_name();
      return result;
    }
    go_deeper();
    Target result = target();
    --depth_;
    tokens_.expect(")");
    return result;
  }

  Target target() {
    Target first = single_target();
    if (!tokens_.is(",")) return first;
    Target all;
    all.parts.push_back(std::move(first));
    while (tokens_.accept(",")) all.parts.push_back(single_target());
    return all;
  }

  Statement loop() {
    Loop result{.target = target()};
    tokens_.expect("in");
    result.sequence = parse_tuple(tokens_, false);
    if (tokens_.accept("if")) result.filter = parse_expression(tokens_);
    if (tokens_.is("recursive")) tokens_.refuse("a recursive loop is not supported");
    ++loops_;
    result.body = body();
    --loops_;
    if (accept_tag("else")) result.otherwise = body();
    expect_end("endfor");
    return result;
  }

  Statement assignment() {
    Target place = target();
    if (tokens_.accept("=")) {
      Expression value = parse_tuple(tokens_);
      tokens_.expect("%}");
      return [place = std::move(place), value = std::move(value)](Context& context) {
        place.assign(context, value(context));
        return Flow::next;
      };
    }
    FilteredBlock text{.filters = tokens_.accept("|") ? parse_filters(tokens_, FilteredBlock::input) : nullptr,
                       .body = body_until("endset")};
    return [place = std::move(place), text = std::move(text)](Context& context) {
      return text.run(context, [&](const Value& value) { place.assign(context, value); });
    };
  }

  Statement filter() {
    FilteredBlock text{.filters = parse_filters(tokens_, FilteredBlock::input), .body = body_until("endfilter")};
    return [text = std::move(text)](Context& context) {
      return text.run(context, [&](const Value& value) { print(context, value); });
    };
  }

  Statement with() {
    std::vector<std::pair<Target, Expression>> assignments;
    while (!tokens_.is("%}")) {
      if (!assignments.empty()) tokens_.expect(",");
      Target place = single_target();
      tokens_.expect("=");
      assignments.emplace_back(std::move(place), parse_expression(tokens_));
    }
    return [assignments = std::move(assignments), inner = body_until("endwith")](Context& context) {
      Value::List values;
      for (const auto& assignment : assignments) values.push_back(assignment.second(context));
      const EnteredScope scope(context);
      for (size_t i = 0; i < values.size(); ++i) assignments[i].first.assign(context, values[i]);
      return inner(context);
    };
  }

  Statement macro() {
    Macro result{.name = tokens_.take_name()};
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      if (!result.parameters.empty()) tokens_.expect(",");
      result.parameters.push_back({tokens_.take_name(), tokens_.accept("=") ? parse_expression(tokens_) : nullptr});
    }
    const size_t start = tokens_.position();
    const int outer_loops = loops_;
    loops_ = 0;
    result.body = body_until("endmacro");
    loops_ = outer_loops;
    const auto uses_special = [&](std::string_view name) {
      const auto is_named = [&](const Macro::Parameter& parameter) { return parameter.name == name; };
      return tokens_.reads_since(start, name) && std::ranges::none_of(result.parameters, is_named);
    };
    result.takes_varargs = uses_special("varargs");
    result.takes_kwargs = uses_special("kwargs");
    return result;
  }

  Tokens tokens_;
  int depth_ = 0;
  int loops_ = 0;  ///< Around the current statement, within its macro.
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > max_source_bytes) detail::fail("the template is larger than 1 MiB");
  body_ = TemplateParser(source).whole();
}

std::string Template::render(Variables variables) const {
  int64_t input_weight = 0;
  for (const auto& entry : variables) input_weight += entry.second.weight();
  variables.merge(global_functions());
  Scope scope{.variables = std::move(variables)};
  Context context{.scope = &scope, .work_left = (int64_t{1} << 27) + 512 * input_weight};
  try {
    body_(context);
  } catch (const InputError& error) {
    detail::fail("line {}: {}", context.line, error.what());
  }
  return std::move(context.output);
}

}  // namespace kvpress::jinja
