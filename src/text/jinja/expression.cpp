#include "text/jinja/expression.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "text/jinja/builtins.hpp"

namespace kvpress::jinja {
namespace {

using ArgumentList = std::vector<std::pair<std::string, Expression>>;  // Positional ones have no name.

Arguments evaluate(const ArgumentList& list, Context& context) {
  Arguments arguments;
  for (const auto& [name, expression] : list) {
    if (name.empty()) {
      arguments.positional.push_back(expression(context));
    } else {
      arguments.named.emplace_back(name, expression(context));
    }
  }
  return arguments;
}

Expression constant(Value value) {
  return [value = std::move(value)](Context&) { return value; };
}

Expression negated(Expression inner) {
  return [inner = std::move(inner)](Context& context) { return Value(!inner(context).truth()); };
}

/// Compiles to closures by recursive descent.
class Parser {
 public:
  explicit Parser(Tokens& tokens) : tokens_(tokens) {}

  Expression conditional() {
    Expression value = binary();
    if (!tokens_.accept("if")) return value;
    count_operation();
    Expression condition = binary();
    Expression otherwise = tokens_.accept("else") ? conditional() : constant({});
    return [value = std::move(value), condition = std::move(condition), otherwise = std::move(otherwise)](
               Context& context) { return condition(context).truth() ? value(context) : otherwise(context); };
  }

  Expression binary(size_t level = 0) {
    static const std::array<std::vector<std::string_view>, 6> levels{
        {{"or"}, {"and"}, {"==", "!=", "<", "<=", ">", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"*", "//", "%"}}};
    if (level == levels.size()) return filtered(signed_operand());
    if (level == 2 && tokens_.accept("not")) {
      count_operation();
      return negated(binary(level));
    }
    Expression left = binary(level + 1);
    while (std::ranges::any_of(levels[level], [&](std::string_view symbol) { return tokens_.is(symbol); })) {
      count_operation();
      std::string symbol = tokens_.take().spelling;
      if (symbol == "not") {
        tokens_.expect("in");
        symbol = "not in";
      }
      left = [symbol, left = std::move(left), right = binary(level + 1)](Context& context) {
        Value first = left(context);
        if (symbol == "and" || symbol == "or") return first.truth() == (symbol == "or") ? first : right(context);
        return apply_operator(context, symbol, first, right(context));
      };
    }
    return left;
  }

 private:
  /// Closures call each other as deeply as operations are chained, so their number bounds the stack.
  void count_operation() {
    if (++operations_ > 2 * max_depth) tokens_.refuse(fmt::format("an expression has over {} parts", 2 * max_depth));
  }

  Expression signed_operand() {
    count_operation();
    if (!tokens_.accept("-")) return suffixed(primary());
    return [inner = signed_operand()](Context& context) {
      return apply_operator(context, "-", int64_t{0}, inner(context));
    };
  }

  Expression filtered(Expression input) {
    while (tokens_.is("|") || tokens_.is("is")) {
      count_operation();
      const bool is_test = tokens_.take().spelling == "is";
      const bool inverted = is_test && tokens_.accept("not");
      const std::string name = tokens_.take_name();
      ArgumentList list = tokens_.accept("(") ? arguments(")") : ArgumentList();
      const Token::Kind next = tokens_.peek().kind;
      if (is_test && list.empty() && (next == Token::string || next == Token::integer))
        list.emplace_back("", primary());
      input = [=, input = std::move(input), list = std::move(list)](Context& context) -> Value {
        if (!is_test) return apply_filter(context, name, input(context), evaluate(list, context));
        return apply_test(context, name, input(context), evaluate(list, context).get(0)) != inverted;
      };
    }
    return input;
  }

  Expression suffixed(Expression self) {
    while (tokens_.is(".") || tokens_.is("[")) {
      count_operation();
      if (tokens_.take().spelling == "[") {
        self = subscript(std::move(self));
        continue;
      }
      const std::string name = tokens_.take_name();
      if (tokens_.accept("(")) {
        self = [name, self = std::move(self), list = arguments(")")](Context& context) {
          return call_method(context, name, self(context), evaluate(list, context));
        };
      } else {
        self = [key = Value(name), self = std::move(self)](Context& context) { return self(context).at(key); };
      }
    }
    return self;
  }

  Expression subscript(Expression self) {
    std::vector<Expression> parts;
    do {
      parts.push_back(tokens_.is(":") || tokens_.is("]") ? constant({}) : conditional());
    } while (parts.size() < 3 && tokens_.accept(":"));
    tokens_.expect("]");
    if (parts.size() == 2) parts.push_back(constant({}));
    return [self = std::move(self), parts = std::move(parts)](Context& context) {
      const Value whole = self(context);
      if (parts.size() == 3) return slice(context, whole, parts[0](context), parts[1](context), parts[2](context));
      context.charge(whole.is_text() ? 64 * whole.weight() : 0);
      return whole.at(parts[0](context));
    };
  }

  ArgumentList arguments(std::string_view close) {
    ArgumentList list;
    while (!tokens_.accept(close)) {
      std::string name;
      if (tokens_.is("=", 1)) {
        name = tokens_.take_name();
        tokens_.take();
      }
      list.emplace_back(name, conditional());
      if (close == "}") {
        tokens_.expect(":");
        list.emplace_back("", conditional());
      }
      if (!tokens_.is(close)) tokens_.expect(",");
    }
    return list;
  }

  Expression primary() {
    if (tokens_.accept("(")) return parenthesized();
    if (tokens_.accept("[")) return list_of(arguments("]"));
    if (tokens_.accept("{")) return map_of(arguments("}"));
    if (tokens_.peek().kind == Token::string) {
      std::string text;
      while (tokens_.peek().kind == Token::string) text += tokens_.take().spelling;
      return constant(text);
    }
    if (tokens_.peek().kind == Token::integer) {
      const std::string_view digits = tokens_.take().spelling;
      int32_t number = 0;
      const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
      if (error != std::errc() || end != digits.end()) tokens_.refuse("a number is malformed or too large");
      return constant(int64_t{number});
    }
    return named(tokens_.take_name());
  }

  Expression parenthesized() {
    if (tokens_.accept(")")) return list_of({});
    Expression first = conditional();
    if (tokens_.accept(")")) return first;
    tokens_.expect(",");
    ArgumentList tuple = arguments(")");
    tuple.emplace(tuple.begin(), "", std::move(first));
    return list_of(std::move(tuple));
  }

  Expression named(const std::string& name) {
    if (name == "true" || name == "True") return constant(true);
    if (name == "false" || name == "False") return constant(false);
    if (name == "none" || name == "None") return constant(nullptr);
    if (!tokens_.accept("(")) return [name](Context& context) { return context.find(name); };
    return [name, list = arguments(")")](Context& context) {
      return call_function(context, name, evaluate(list, context));
    };
  }

  static Expression list_of(ArgumentList list) {
    return [list = std::move(list)](Context& context) {
      context.charge(64 * std::ssize(list));
      return Value(evaluate(list, context).positional);
    };
  }

  static Expression map_of(ArgumentList list) {
    return [pairs = list_of(std::move(list))](Context& context) {
      const Value::List items = pairs(context).items();
      Value::Map entries;
      for (size_t i = 0; i + 1 < items.size(); i += 2) {
        context.charge(items[i].weight());
        entries.emplace_back(items[i].text(), items[i + 1]);
      }
      return Value(std::move(entries));
    };
  }

  Tokens& tokens_;
  int operations_ = 0;
};

}  // namespace

Expression parse_expression(Tokens& tokens, bool conditional) {
  const int line = tokens.peek().line;
  Parser parser(tokens);
  return [line, expression = conditional ? parser.conditional() : parser.binary()](Context& context) {
    context.line = line;
    context.charge(256);
    return expression(context);
  };
}

}  // namespace kvpress::jinja
