#include "text/jinja/expression.hpp"

#include <algorithm>
#include <charconv>

#include "text/jinja/builtins.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;
using Flavor = Value::Flavor;

struct Argument {
  std::string name;  ///< Empty for a positional one, and "*" or "**" for one that is unpacked.
  Expression value;
};

Arguments evaluate(const std::vector<Argument>& list, Context& context) {
  Arguments arguments;
  for (const auto& [name, expression] : list) {
    const Value value = expression(context);
    if (name.empty()) {
      arguments.positional.push_back(value);
    } else if (name == "*") {
      for (const Value& item : context.items_of(value)) arguments.positional.push_back(item);
    } else if (name == "**") {
      context.charge(4 * value.weight());
      for (const auto& [key, member] : value.entries()) arguments.named[key.text()] = member;
    } else {
      context.charge(std::ssize(name));
      arguments.named[name] = value;
    }
  }
  return arguments;
}

Expression constant(Value value) {
  return [value = std::move(value)](Context&) { return value; };
}

Expression variable(std::string name) {
  return [name = std::move(name)](Context& context) { return context.find(name); };
}

Expression sequence_of(std::vector<Expression> items, Flavor flavor) {
  return [items = std::move(items), flavor](Context& context) {
    Value::List values;
    for (const Expression& item : items) values.push_back(item(context));
    return Value(std::move(values), flavor);
  };
}

/// Compiles one expression to closures by recursive descent, from the loosest operators to the tightest.
class Parser {
 public:
  explicit Parser(Tokens& tokens) : tokens_(tokens), line_(tokens.peek().line) {}

  /// Adds the accounts of lines, work and stack to a whole expression.
  Expression finish(Expression expression) const {
    return [line = line_, parts = parts_, depth = depth_, expression = std::move(expression)](Context& context) {
      context.line = line;
      context.charge(item_cost * parts);
      const StackUse use(context, depth);
      return expression(context);
    };
  }

  Expression tuple(bool conditionals = true) {
    std::vector<Expression> items;
    bool has_comma = false;
    Siblings siblings(*this);
    while (items.empty() || !(tokens_.is(")") || tokens_.is("%}") || tokens_.is("}}"))) {
      items.push_back(siblings.read([&] { return conditionals ? conditional() : logical(); }));
      if (!tokens_.accept(",")) break;
      has_comma = true;
    }
    return has_comma ? sequence_of(std::move(items), Flavor::tuple) : std::move(items[0]);
  }

  Expression conditional() {
    Expression value = logical();
    while (tokens_.accept("if")) {
      count_part();
      Expression condition = logical();
      Expression otherwise = tokens_.accept("else") ? conditional() : constant({});
      value = [value = std::move(value), condition = std::move(condition), otherwise = std::move(otherwise)](
                  Context& context) { return condition(context).truth() ? value(context) : otherwise(context); };
    }
    return value;
  }

  Expression filter(Expression input) {
    count_part();
    const std::string name = tokens_.take_name();
    std::vector<Argument> list = tokens_.accept("(") ? arguments() : std::vector<Argument>();
    return [name, input = std::move(input), list = std::move(list)](Context& context) {
      const Value value = input(context);
      return apply_filter(context, name, value, evaluate(list, context));
    };
  }

 private:
  /// Items of one list are evaluated in turn, so only the deepest counts towards the stack.
  class Siblings {
   public:
    explicit Siblings(Parser& parser) : depth_(parser.depth_), start_(parser.depth_) {}
    Expression read(const auto& parse) {
      const int deepest = depth_;
      depth_ = start_;
      Expression item = parse();
      depth_ = std::max(depth_, deepest);
      return item;
    }

   private:
    int& depth_;
    int start_;
  };

  /// Closures call each other as deeply as parts are chained, so their number bounds the stack.
  void count_part() {
    ++parts_;
    if (++depth_ > 2 * max_depth) tokens_.refuse(fmt::format("an expression has over {} parts", 2 * max_depth));
  }

  bool at_any(std::initializer_list<std::string_view> words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return tokens_.is(word); });
  }

  Expression logical(bool is_or = true) {
    const auto operand = [&] { return is_or ? logical(false) : negation(); };
    Expression left = operand();
    while (tokens_.accept(is_or ? "or" : "and")) {
      count_part();
      left = [is_or, left = std::move(left), right = operand()](Context& context) {
        Value first = left(context);
        return first.truth() == is_or ? first : right(context);
      };
    }
    return left;
  }

  Expression negation() {
    if (!tokens_.accept("not")) return comparison();
    count_part();
    return [inner = negation()](Context& context) { return Value(!inner(context).truth()); };
  }

  /// `a < b < c` means `a < b and b < c`.
  Expression comparison() {
    Expression first = binary();
    std::vector<std::pair<std::string, Expression>> links;
    while (at_any({"==", "!=", "<", "<=", ">", ">=", "in", "not"})) {
      count_part();
      const std::string symbol = tokens_.take().spelling;
      if (symbol == "not") tokens_.expect("in");
      links.emplace_back(symbol == "not" ? "not in" : symbol, binary());
    }
    if (links.empty()) return first;
    return [first = std::move(first), links = std::move(links)](Context& context) {
      Value left = first(context);
      for (const auto& [symbol, next] : links) {
        Value right = next(context);
        if (!apply_operator(context, symbol, left, right).truth()) return Value(false);
        left = std::move(right);
      }
      return Value(true);
    };
  }

  Expression binary(size_t level = 0) {
    static const std::array<std::vector<std::string_view>, 4> levels{
        {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
    if (level == levels.size()) return filtered(signed_operand());
    Expression left = binary(level + 1);
    while (std::ranges::any_of(levels[level], [&](std::string_view symbol) { return tokens_.is(symbol); })) {
      count_part();
      const std::string symbol = tokens_.take().spelling;
      left = [symbol, left = std::move(left), right = binary(level + 1)](Context& context) {
        const Value first = left(context);
        return apply_operator(context, symbol, first, right(context));
      };
    }
    return left;
  }

  Expression signed_operand() {
    count_part();
    if (!at_any({"-", "+"})) return suffixed(primary());
    const int64_t sign = tokens_.take().spelling == "-" ? -1 : 1;
    return [sign, inner = signed_operand()](Context& context) {
      const Value value = inner(context);
      if (!value.is_number()) value.refuse("a number");
      return apply_operator(context, "*", sign, value);
    };
  }

  Expression filtered(Expression input) {
    while (at_any({"|", "is"})) {
      input = tokens_.take().spelling == "|" ? filter(std::move(input)) : test(std::move(input));
    }
    return input;
  }

  Expression test(Expression input) {
    count_part();
    const bool inverted = tokens_.accept("not");
    const std::string name = tokens_.take_name();
    std::vector<Argument> list;
    const bool at_operand = tokens_.peek().kind != Token::symbol || at_any({"[", "{"});
    if (tokens_.accept("(")) {
      list = arguments();
    } else if (at_operand && !at_any({"and", "or", "if", "else", "is"})) {
      list.push_back({"", suffixed(primary())});
    }
    return [name, inverted, input = std::move(input), list = std::move(list)](Context& context) {
      const Value value = input(context);
      return Value(apply_test(context, name, value, evaluate(list, context)) != inverted);
    };
  }

  Expression suffixed(Expression self) {
    while (at_any({".", "[", "("})) {
      count_part();
      const std::string previous = tokens_.last_taken().spelling;
      const std::string symbol = tokens_.take().spelling;
      if (symbol == "(") {
        self = call(std::move(self), previous);
      } else if (symbol == "[") {
        self = subscript(std::move(self));
      } else if (tokens_.peek().kind == Token::number) {
        self = item(std::move(self), primary());
      } else {
        self = [name = Value(tokens_.take_name()), self = std::move(self)](Context& context) {
          return get_attribute(context, self(context), name);
        };
      }
    }
    return self;
  }

  Expression call(Expression callee, const std::string& name) {
    return [name, callee = std::move(callee), list = arguments()](Context& context) {
      const Value function = callee(context);
      if (!function.is_object()) fail("the function or method {:?} is not supported", name);
      const Arguments values = evaluate(list, context);
      const int line = context.line;
      Value result = function.object().call(context, values);
      context.line = line;
      return result;
    };
  }

  static Expression item(Expression self, Expression key) {
    return [self = std::move(self), key = std::move(key)](Context& context) {
      const Value whole = self(context);
      return get_item(context, whole, key(context));
    };
  }

  Expression subscript(Expression self) {
    std::vector<Expression> bounds;
    do {
      bounds.push_back(at_any({":", "]"}) ? constant({}) : conditional());
    } while (bounds.size() < 3 && tokens_.accept(":"));
    tokens_.expect("]");
    if (bounds.size() == 1) return item(std::move(self), std::move(bounds[0]));
    bounds.resize(3, constant({}));
    return [self = std::move(self), bounds = std::move(bounds)](Context& context) {
      const std::array values{self(context), bounds[0](context), bounds[1](context), bounds[2](context)};
      return slice(context, values[0], values[1], values[2], values[3]);
    };
  }

  /// Calls `read_one` for each item up to `close`, and gives it a function that reads an expression.
  void separated(std::string_view close, const auto& read_one) {
    count_part();
    Siblings siblings(*this);
    while (!tokens_.accept(close)) {
      read_one([&] { return siblings.read([&] { return conditional(); }); });
      if (!tokens_.is(close)) tokens_.expect(",");
    }
  }

  std::vector<Argument> arguments() {
    std::vector<Argument> list;
    separated(")", [&](const auto& expression) {
      std::string name;
      if (at_any({"*", "**"})) {
        name = tokens_.take().spelling;
      } else if (tokens_.is("=", 1)) {
        name = tokens_.take_name();
        tokens_.take();
      }
      list.push_back({std::move(name), expression()});
    });
    return list;
  }

  Expression primary() {
    if (tokens_.accept("(")) return parenthesized();
    if (tokens_.accept("[")) return list_literal();
    if (tokens_.accept("{")) return map_literal();
    if (tokens_.peek().kind == Token::number) return constant(number());
    if (tokens_.peek().kind == Token::string) {
      std::string text;
      while (tokens_.peek().kind == Token::string) text += tokens_.take().spelling;
      return constant(text);
    }
    const std::string name = tokens_.take_name();
    if (name == "true" || name == "True") return constant(true);
    if (name == "false" || name == "False") return constant(false);
    if (name == "none" || name == "None") return constant(nullptr);
    return variable(name);
  }

  Value number() {
    const std::string_view digits = tokens_.take().spelling;
    const bool is_whole = digits.find_first_of(".eE") == digits.npos;
    double value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error != std::errc() || end != digits.end() || (is_whole && value >= 0x1p53)) {
      tokens_.refuse("a number is malformed or too large");
    }
    return is_whole ? Value(static_cast<int64_t>(value)) : Value(value);
  }

  Expression parenthesized() {
    Expression inner = tokens_.is(")") ? sequence_of({}, Flavor::tuple) : tuple();
    tokens_.expect(")");
    return inner;
  }

  Expression list_literal() {
    std::vector<Expression> items;
    separated("]", [&](const auto& expression) { items.push_back(expression()); });
    return sequence_of(std::move(items), Flavor::plain);
  }

  Expression map_literal() {
    std::vector<std::pair<Expression, Expression>> pairs;
    separated("}", [&](const auto& expression) {
      Expression key = expression();
      tokens_.expect(":");
      pairs.emplace_back(std::move(key), expression());
    });
    return [pairs = std::move(pairs)](Context& context) {
      Value::Entries entries;
      for (const auto& [key, value] : pairs) {
        Value name = key(context);
        context.charge(item_cost + name.weight());
        entries.emplace_back(std::move(name), value(context));
      }
      return Value(entries);
    };
  }

  Tokens& tokens_;
  int line_;
  int64_t parts_ = 0;
  int depth_ = 0;
};

}  // namespace

Expression parse_expression(Tokens& tokens) {
  Parser parser(tokens);
  return parser.finish(parser.conditional());
}

Expression parse_tuple(Tokens& tokens, bool conditional) {
  Parser parser(tokens);
  return parser.finish(parser.tuple(conditional));
}

Expression parse_filters(Tokens& tokens, const std::string& input) {
  Parser parser(tokens);
  Expression result = parser.filter(variable(input));
  while (tokens.accept("|")) result = parser.filter(std::move(result));
  return parser.finish(std::move(result));
}

}  // namespace kvpress::jinja
