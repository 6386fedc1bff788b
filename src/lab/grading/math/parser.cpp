#include "grading/math/parser.hpp"

#include <algorithm>
#include <map>
#include <numbers>
#include <set>

namespace kvpress::detail::math {
namespace {

using Kind = Value::Kind;

constexpr int max_depth = 64;

struct Unreadable {};

Value scalar(const Number& number) { return {.number = number}; }
Value tuple(std::string form, std::vector<Value> items) {
  return {.kind = Kind::tuple, .items = std::move(items), .form = std::move(form)};
}

Number number_of(const Value& value) {
  if (value.kind != Kind::number) throw Unreadable();
  return value.number;
}

/// Any large number will do that no answer is likely to be.
Number infinity() { return Number::constant(std::numbers::egamma_v<long double> * 1e300L); }

Value scaled(const Number& factor, Value value) {
  if (value.kind == Kind::number) return {.number = factor * value.number, .unit = value.unit};
  if (value.form != "()") throw Unreadable();
  for (Value& item : value.items) item = scaled(factor, std::move(item));
  return value;
}

/// 0 < x <= 3 is (0, 3]. Other inequalities stay as they are.
Value as_interval(Value chain) {
  const auto is_bound = [](const Value& side) { return side.kind == Kind::number && side.number.is_constant(); };
  std::vector<Value> sides = chain.items;
  std::string signs = chain.form;
  if (sides.size() == 2 && is_bound(sides[0])) {
    sides.push_back(scalar(infinity()));
    signs += '<';
  } else if (sides.size() == 2) {
    sides.insert(sides.begin(), scalar(-infinity()));
    signs = '<' + signs;
  }
  if (sides.size() != 3 || !is_bound(sides[0]) || sides[1].name.empty() || !is_bound(sides[2])) return chain;
  return tuple({signs[0] == '<' ? '(' : '[', signs[1] == '<' ? ')' : ']'}, {sides[0], sides[2]});
}

/// Recursive descent, from the loosest binding to the tightest. It evaluates as it reads.
class Parser {
 public:
  /// `upper_sign` chooses how to read a plus-minus sign.
  Parser(std::span<const Token> tokens, bool upper_sign)
      : tokens_(tokens.begin(), tokens.end()), upper_sign_(upper_sign) {}

  Value whole() {
    Value value = one_or(Kind::list, items());
    if (next_ < tokens_.size()) throw Unreadable();
    return value;
  }

 private:
  const Token& peek(size_t ahead = 0) const {
    static const Token end{Token::Kind::symbol, ""};
    return next_ + ahead < tokens_.size() ? tokens_[next_ + ahead] : end;
  }
  bool sees(std::string_view symbol, size_t ahead = 0) const {
    return peek(ahead).kind == Token::Kind::symbol && peek(ahead).text == symbol;
  }
  bool sees(Token::Kind kind, size_t ahead = 0) const { return peek(ahead).kind == kind; }
  bool sees_integer(size_t ahead = 0) const {
    return sees(Token::Kind::number, ahead) && peek(ahead).text.find('.') == std::string::npos;
  }
  std::string take() {
    if (next_ == tokens_.size()) throw Unreadable();
    return tokens_[next_++].text;
  }
  bool accept(std::string_view symbol) {
    if (!sees(symbol)) return false;
    ++next_;
    return true;
  }
  void expect(std::string_view symbol) {
    if (!accept(symbol)) throw Unreadable();
  }

  static Value one_or(Kind kind, std::vector<Value> values) {
    return values.size() == 1 ? std::move(values[0]) : Value{.kind = kind, .items = std::move(values)};
  }

  std::vector<Value> items() {
    std::vector<Value> values{relation()};
    while (accept(",")) values.push_back(relation());
    return values;
  }

  Value relation() {
    Value first = set_union();
    if (!first.name.empty() && accept("in")) return set_union();
    if (sees("=") || sees("approx")) {
      Value last = first;
      while (accept("=")) last = set_union();
      // An exact value goes before its approximation.
      const bool only_names = !last.name.empty();
      if (accept("approx")) {
        const Value approximation = set_union();
        if (only_names) last = approximation;
      }
      if (first.name.empty() && first.kind == Kind::number && first.number.is_constant() && last.number.is_constant())
        return last;
      if (first.name.empty() && !last.name.empty()) std::swap(first, last);  // 4 = x
      return {.kind = Kind::relation, .items = {std::move(first), std::move(last)}, .form = "="};
    }
    const bool descends = sees(">") || sees("ge");
    Value chain{.kind = Kind::relation, .items = {std::move(first)}};
    while (descends ? sees(">") || sees("ge") : sees("<") || sees("le")) {
      chain.form += take().size() == 1 ? '<' : '[';
      chain.items.push_back(set_union());
    }
    if (chain.form.empty()) return std::move(chain.items[0]);
    if (descends) {
      std::ranges::reverse(chain.items);
      std::ranges::reverse(chain.form);
    }
    return as_interval(std::move(chain));
  }

  Value set_union() {
    std::vector<Value> parts{ratio()};
    while (accept("cup")) parts.push_back(ratio());
    return one_or(Kind::set, std::move(parts));
  }

  Value ratio() {
    std::vector<Value> parts{quantity()};
    while (accept(":")) parts.push_back(quantity());
    return parts.size() == 1 ? std::move(parts[0]) : tuple(":", std::move(parts));
  }

  /// A sum, and the words after it.
  Value quantity() {
    static const std::map<std::string_view, uint32_t> multiples{
        {"hundred", 100}, {"thousand", 1'000}, {"million", 1'000'000}, {"billion", 1'000'000'000}};
    static const std::set<std::string_view> no_units{"squared", "cubed",     "factorial", "halves",   "thirds",
                                                     "fourths", "fifths",    "tenths",    "trillion", "not",
                                                     "wrong",   "incorrect", "plus",      "minus",    "root"};
    Value value = sum();
    if (!value.name.empty()) return value;
    for (; sees(Token::Kind::word) && multiples.contains(peek().text); take())
      value = scaled(Number::integer(multiples.at(peek().text)), std::move(value));
    for (bool is_first = true; sees(Token::Kind::word); is_first = false) {
      const std::string word = take();
      if (is_first && no_units.contains(word)) throw Unreadable();
      if (is_first && value.unit.empty()) value.unit = standard_unit(word);
      accept(".");
      if (accept("^")) argument();
      // The s of m/s is read as a variable.
      while ((sees("/") || sees("*") || sees("-")) && sees(Token::Kind::letter, 1)) {
        take();
        while (sees(Token::Kind::letter)) take();
        if (accept("^")) argument();
      }
      if ((sees("/") || sees("*") || sees("-")) && sees(Token::Kind::word, 1)) take();
    }
    return value;
  }

  bool sees_sign() const { return sees("+") || sees("-") || sees("pm") || sees("mp"); }

  /// Takes any signs, and says whether they make a minus.
  bool negates() {
    bool negative = false;
    while (sees_sign()) {
      const std::string sign = take();
      negative ^= sign == "-" || sign == (upper_sign_ ? "mp" : "pm");
    }
    return negative;
  }

  Value sum() {
    Value total = signed_by(&Parser::product);
    while (sees_sign()) total = scalar(number_of(total) + number_of(signed_by(&Parser::product)));
    return total;
  }

  Value signed_by(Value (Parser::*operand)()) {
    const bool negative = negates();
    return negative ? scaled(-Number::integer(1), (this->*operand)()) : (this->*operand)();
  }

  bool sees_function() const { return sees(Token::Kind::symbol) && is_function(peek().text); }

  /// Whether something follows that multiplies without a sign.
  bool sees_factor() const {
    return sees(Token::Kind::letter) || sees("(") || sees("{") || sees("frac") || sees("sqrt") || sees("binom") ||
           sees("lfloor") || sees("lceil") || sees("begin") || (sees("|") && !in_bars_) || sees_function();
  }

  Value product() {
    Value result = power_of();
    while (true) {
      if (accept("*")) {
        result = scaled(number_of(result), signed_by(&Parser::power_of));
      } else if (accept("/")) {
        result = scaled(Number::integer(1) / number_of(signed_by(&Parser::power_of)), std::move(result));
      } else if (sees_factor() || (sees(Token::Kind::number) && tokens_[next_ - 1].kind == Token::Kind::symbol)) {
        const bool is_call = !result.name.empty() && sees("(");
        const std::string name = result.name;
        result = scaled(number_of(result), power_of());
        if (is_call) result.name = name + "()";
      } else {
        return result;
      }
    }
  }

  Value power_of() {
    Value base = atom();
    while (true) {
      if (accept("^")) {
        base = scalar(power(number_of(base), number_of(signed_by(&Parser::exponent))));
      } else if (accept("!")) {
        if (sees("!")) throw Unreadable();
        base = scalar(factorial(number_of(base)));
      } else if (sees("%") || sees("degree")) {
        base.unit = take();
        if (base.unit == "degree" && (peek().text == "C" || peek().text == "F")) take();
      } else {
        return base;
      }
    }
  }

  /// In 2^3/4 and x^2\frac12, the exponent is no mixed number.
  Value exponent() { return sees(Token::Kind::number) ? scalar(Number::decimal(take())) : atom(); }

  /// Of a command. Without braces it is one digit: \frac12 is a half.
  Number argument() {
    if (!sees_integer()) return number_of(exponent());
    std::string& digits = tokens_[next_].text;
    const Number digit = Number::decimal(digits.substr(0, 1));
    if (digits.size() > 1) {
      digits.erase(0, 1);
    } else {
      take();
    }
    return digit;
  }

  Value atom() {
    if (++depth_ > max_depth) throw Unreadable();
    Value value = sees(Token::Kind::number) ? numeral() : sees(Token::Kind::symbol) ? construct() : named();
    --depth_;
    return value;
  }

  std::string subscript() {
    if (!accept("{")) return take();
    std::string text;
    while (!accept("}")) text += take();
    return text;
  }

  Value numeral() {
    const bool is_integer = sees_integer();
    const std::string digits = take();
    const Number number = Number::decimal(digits);
    if (accept("_")) return {.number = number, .unit = "_" + subscript()};
    if (is_integer && sees(".") && sees("overline", 1)) take();
    if (accept("overline")) return scalar(number + repeating_tail(digits));
    return scalar(is_integer ? number + mixed_fraction() : number);
  }

  Number repeating_tail(std::string_view digits) {
    const std::string period = subscript();
    if (period.find_first_not_of("0123456789") != period.npos) throw Unreadable();
    const size_t places = digits.size() - std::min(digits.find('.'), digits.size() - 1) - 1;
    return Number::decimal(period) / Number::decimal(std::string(period.size(), '9') + std::string(places, '0'));
  }

  /// The quarter of 2\frac{1}{4} or 2 1/4, and otherwise zero.
  Number mixed_fraction() {
    if (sees_integer() && sees("/", 1) && sees_integer(2)) {
      const Number numerator = Number::decimal(take());
      take();
      return numerator / Number::decimal(take());
    }
    if (!sees("frac")) return Number::integer(0);
    // Both arguments must be digits alone.
    size_t ahead = 1;
    for (size_t arguments = 0; arguments < 2;) {
      if (sees("{", ahead) && sees_integer(ahead + 1) && sees("}", ahead + 2)) {
        ahead += 3;
        ++arguments;
      } else if (sees_integer(ahead)) {
        arguments += peek(ahead++).text.size();
      } else {
        return Number::integer(0);
      }
    }
    return number_of(atom());
  }

  Value named() {
    const bool is_word = sees(Token::Kind::word);
    std::string name = take();
    while (is_word && sees(Token::Kind::word)) name += " " + take();
    if (accept("_")) name += "_" + subscript();
    while (accept("'")) name += '\'';
    if (name == "pi") return scalar(Number::constant(std::numbers::pi_v<long double>));
    if (name == "e") return scalar(Number::constant(std::numbers::e_v<long double>));
    if (name == "i") return scalar(Number::constant({0, 1}));
    if (name == "infty") return scalar(infinity());
    return {.number = Number::variable(name), .name = name};
  }

  Value construct() {
    const std::string symbol = take();
    if (symbol == "(" || symbol == "[" || symbol == "langle") return bracketed(symbol == "[" ? '[' : '(');
    if (symbol == "{") return enclosed(Kind::list, "}");
    if (symbol == "emptyset" || (symbol == "\\{" && accept("\\}"))) return {.kind = Kind::set};
    if (symbol == "\\{") return enclosed(Kind::set, "\\}");
    if (symbol == "begin") return matrix();
    if (symbol == "lfloor") return scalar(call("floor", number_of(enclosed(Kind::list, "rfloor"))));
    if (symbol == "lceil") return scalar(call("ceil", number_of(enclosed(Kind::list, "rceil"))));
    if (symbol == "|") {
      in_bars_ = true;
      const Number inner = number_of(enclosed(Kind::list, "|"));
      in_bars_ = false;
      return scalar(call("abs", inner));
    }
    if (symbol == "frac" || symbol == "binom") {
      const Number above = argument();
      const Number below = argument();
      return scalar(symbol == "frac" ? above / below : factorial(above) / factorial(below) / factorial(above - below));
    }
    if (symbol == "sqrt") {
      const Number degree = accept("[") ? number_of(enclosed(Kind::list, "]")) : Number::integer(2);
      return scalar(root(number_of(exponent()), degree));
    }
    if (symbol == "mathbb" && subscript() == "R") return tuple("()", {scalar(-infinity()), scalar(infinity())});
    if (is_function(symbol)) return scalar(function(symbol));
    throw Unreadable();
  }

  Value enclosed(Kind kind, std::string_view closing) {
    std::vector<Value> values = items();
    expect(closing);
    return one_or(kind, std::move(values));
  }

  Value bracketed(char opening) {
    std::vector<Value> values = items();
    const bool is_square = accept("]");
    if (!is_square && !accept("rangle")) expect(")");
    if (values.size() == 1) return std::move(values[0]);
    Value result = tuple({opening, is_square ? ']' : ')'}, std::move(values));
    if (std::ranges::none_of(result.items, &std::string::empty, &Value::name)) {
      for (const Value& item : result.items) result.name += item.name + ",";
    }
    return result;
  }

  /// A tuple of rows. A column is a plain tuple, as a vector may be written either way.
  Value matrix() {
    std::vector<Value> rows;
    while (!accept("end")) {
      std::vector<Value> row{sum()};
      while (accept("&")) row.push_back(sum());
      if (!sees("end")) expect("\\");
      rows.push_back(row.size() == 1 ? std::move(row[0]) : tuple("()", std::move(row)));
    }
    return tuple("()", std::move(rows));
  }

  Number function(const std::string& name) {
    std::optional<Number> base;
    if (name == "log" && accept("_")) base = peek().text == "10" ? Number::decimal(take()) : argument();
    const Number raised_to = accept("^") ? argument() : Number::integer(1);

    // \sin 2x takes the whole product, and \sin(2) x only what is in brackets.
    const bool has_brackets = sees("(") || sees("{");
    Value operand = has_brackets ? atom() : power_of();
    while (!has_brackets && sees(Token::Kind::letter)) operand = scaled(number_of(operand), power_of());
    Number x = number_of(operand);
    if (operand.unit == "degree") x = x * Number::constant(std::numbers::pi_v<long double> / 180);

    if (raised_to.real_constant() == -1 && is_function("arc" + name)) return call("arc" + name, x);
    return power(base ? call("ln", x) / call("ln", *base) : call(name, x), raised_to);
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
  bool in_bars_ = false;
  bool upper_sign_;
};

bool is_identical(const Value& a, const Value& b) {
  return a.number.at == b.number.at && std::ranges::equal(a.items, b.items, is_identical);
}

/// Joins the two readings of an answer with plus-minus signs.
Value joined(Value upper, Value lower) {
  if ((upper.kind != Kind::list && upper.kind != Kind::set) || upper.items.size() != lower.items.size())
    return {.kind = Kind::list, .items = {std::move(upper), std::move(lower)}};
  for (size_t i = 0; i < lower.items.size(); ++i) {
    if (!is_identical(upper.items[i], lower.items[i])) upper.items.push_back(lower.items[i]);
  }
  return upper;
}

}  // namespace

std::optional<Value> parse(std::span<const Token> tokens) {
  const bool has_two_readings = std::ranges::any_of(tokens, [](const Token& token) {
    return token.kind == Token::Kind::symbol && (token.text == "pm" || token.text == "mp");
  });
  try {
    Value upper = Parser(tokens, true).whole();
    return has_two_readings ? joined(std::move(upper), Parser(tokens, false).whole()) : upper;
  } catch (const Unreadable&) {
    return std::nullopt;
  }
}

}  // namespace kvpress::detail::math
