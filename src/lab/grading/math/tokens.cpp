#include "grading/math/tokens.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "grading/math/number.hpp"
#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail::math {
namespace {

using Spellings = std::initializer_list<std::pair<std::string_view, std::string_view>>;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

std::string in_latex(std::string_view text) {
  std::string result(text);
  for (const auto& [from, to] :
       Spellings{{"−", "-"},         {"–", "-"},      {"×", "*"},        {"·", "*"},         {"⋅", "*"},
                 {"÷", "/"},         {"π", "\\pi "},  {"∞", "\\infty "}, {"√", "\\sqrt "},   {"θ", "\\theta "},
                 {"≤", "\\le "},     {"≥", "\\ge "},  {"≠", "\\ne "},    {"<=", "\\le "},    {">=", "\\ge "},
                 {"±", "\\pm "},     {"∪", "\\cup "}, {"∈", "\\in "},    {"≈", "\\approx "}, {"∅", "\\emptyset "},
                 {"°", "\\degree "}, {"²", "^2"},     {"³", "^3"},       {"½", "\\frac12 "}, {"¼", "\\frac14 "},
                 {"¾", "\\frac34 "}, {"€", "$"},      {"£", "$"},        {"¥", "$"},         {"**", "^"},
                 {"a.m.", " am"},    {"p.m.", " pm"}, {"A.M.", " am"},   {"P.M.", " pm"}}) {
    result = replace_all(result, from, to);
  }
  static const Regex degrees(R"(\^\s*(\\circ|\{\s*\\circ\s*\}))");
  static const Regex thousands(R"((?<=[0-9])(,\\!\s*|\{,\}|\\[, ]|[\x{A0}\x{2009}\x{202F}])(?=[0-9]{3}(?![0-9])))");
  return replace_all(replaced(thousands, replaced(degrees, result, "\\degree "), ""), "{,}", ".");
}

class Tokenizer {
 public:
  explicit Tokenizer(std::string_view text) : source_(in_latex(text)), rest_(source_) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      const Character next = first_character(rest_);
      if (is_space(next.code) || next.code == '~' || next.code == '$') {
        take(next.size);
      } else if (is_digit(rest_[0]) || (rest_[0] == '.' && rest_.size() > 1 && is_digit(rest_[1]))) {
        number();
      } else if (is_letter(rest_[0])) {
        letters();
      } else if (rest_[0] == '\\' && rest_.size() > 1) {
        command();
      } else {
        punctuation(take(next.size));
      }
    }
    while (!tokens_.empty() && tokens_.back().text == ".") tokens_.pop_back();
    return std::move(tokens_);
  }

 private:
  /// What an open brace belongs to. Those of a font are dropped with it.
  enum class Brace { group, font, text };

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view take_while(bool (*fits)(char)) {
    return take(std::ranges::find_if_not(rest_, fits) - rest_.begin());
  }
  void add(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text)}); }
  bool in_text() const { return !braces_.empty() && braces_.back() == Brace::text; }

  void number() {
    static const Regex plain(R"(^[0-9]*(\.[0-9]+)?)");
    static const Regex grouped(R"(^[1-9][0-9]{0,2}((,[0-9]{3})+|( [0-9]{3})+)(?![0-9]|,[0-9])(\.[0-9]+)?)");
    // 2e-1 is more likely to be about Euler's number than 0.2 is to be written so.
    static const Regex exponent(R"(^[eE]([+-]?[0-9]{2,3}|[0-9])(?![0-9]))");
    static const Regex short_exponent(R"(^[eE][+-][0-9](?![0-9]))");
    // Between brackets, (2,100) is a pair.
    const bool in_list = open_brackets_ > 0 || (!tokens_.empty() && tokens_.back().text == "," && follows(','));
    const std::string_view with_groups = in_list ? "" : first_match(grouped, rest_);
    std::string digits(take(with_groups.empty() ? first_match(plain, rest_).size() : with_groups.size()));
    std::erase_if(digits, [](char c) { return c == ',' || c == ' '; });

    std::string_view scale = first_match(exponent, rest_);
    if (scale.empty() && (digits == "1" || digits.find('.') != digits.npos)) scale = first_match(short_exponent, rest_);
    if (scale.empty()) return add(Token::Kind::number, digits);
    add(Token::Kind::symbol, "{");
    add(Token::Kind::number, digits);
    for (Token& token : tokenize("*10^{" + std::string(take(scale.size()).substr(1)) + "}"))
      tokens_.push_back(std::move(token));
    add(Token::Kind::symbol, "}");
  }

  bool follows(char c) const { return rest_.data() != source_.data() && *(rest_.data() - 1) == c; }

  /// A run of letters is a word, or a product of variables such as xyz.
  void letters() {
    const bool after_number = !tokens_.empty() && tokens_.back().kind == Token::Kind::number;
    const bool after_space = follows(' ');
    const std::string_view run = take_while(is_letter);
    const std::string word = to_lower(run);
    if (word == "and" || word == "or") return separator();
    if (word == "pi") return add(Token::Kind::letter, word);
    if (word == "inf" || word == "infinity" || word == "oo") return add(Token::Kind::letter, "infty");
    if (word == "percent") return add(Token::Kind::symbol, "%");
    if (word == "degree" || word == "degrees") return add(Token::Kind::symbol, "degree");
    if (word == "sqrt" || is_function(word)) return add(Token::Kind::symbol, word);

    bool is_word = false;
    if (in_text()) {
      is_word = run != "e" && run != "i" && (run.size() > 1 || !tokens_.empty());
    } else if (!tokens_.empty() && tokens_.back().kind == Token::Kind::word) {
      is_word = true;
    } else if (!standard_unit(word).empty()) {
      is_word = run.size() > 2 || (after_number && (run.size() > 1 || (after_space && tokens_.size() == 1)));
    } else {
      const bool has_vowel = word.find_first_of("aeiou") != word.npos;
      is_word = has_vowel && (run.size() > 3 || (run.size() == 3 && after_space) || word == "yes" || word == "odd") &&
                !word.starts_with("abc");
    }
    if (is_word) return add(Token::Kind::word, word);
    for (const char letter : run) add(Token::Kind::letter, {&letter, 1});
  }

  void separator() {
    if (tokens_.empty() || tokens_.back().text != ",") add(Token::Kind::symbol, ",");
  }

  void command() {
    static const std::set<std::string_view> looks{
        "left",      "right", "big",   "Big", "bigl", "bigr", "Bigl", "Bigr", "displaystyle",
        "textstyle", "quad",  "qquad", "rm",  "bf",   ",",    ";",    ":",    "!",
        " ",         "$",     "(",     ")",   "[",    "]"};
    static const std::map<std::string_view, Brace> fonts{
        {"text", Brace::text},   {"textbf", Brace::text},     {"textit", Brace::text},       {"textrm", Brace::text},
        {"mbox", Brace::text},   {"mathrm", Brace::text},     {"textnormal", Brace::text},   {"mathbf", Brace::font},
        {"mathit", Brace::font}, {"boldsymbol", Brace::font}, {"operatorname", Brace::font}, {"boxed", Brace::font}};
    static const std::map<std::string_view, std::string_view> synonyms{
        {"dfrac", "frac"}, {"tfrac", "frac"},  {"cfrac", "frac"},  {"dbinom", "binom"}, {"tbinom", "binom"},
        {"cdot", "*"},     {"times", "*"},     {"div", "/"},       {"leq", "le"},       {"leqslant", "le"},
        {"geq", "ge"},     {"geqslant", "ge"}, {"lt", "<"},        {"gt", ">"},         {"neq", "ne"},
        {"lvert", "|"},    {"rvert", "|"},     {"vert", "|"},      {"{", "\\{"},        {"}", "\\}"},
        {"lbrace", "\\{"}, {"rbrace", "\\}"},  {"circ", "degree"}, {"bar", "overline"}, {"varnothing", "emptyset"}};
    static const std::set<std::string_view> named_letters{
        "pi", "infty", "alpha", "beta", "gamma",  "delta", "epsilon", "theta", "lambda", "mu",
        "nu", "rho",   "sigma", "tau",  "varphi", "phi",   "psi",     "omega", "ell",    "hbar"};
    take(1);
    const std::string_view name = is_letter(rest_[0]) ? take_while(is_letter) : take(first_character(rest_).size);
    if (looks.contains(name)) return;
    if (const auto font = fonts.find(name); font != fonts.end()) {
      rest_ = trim_left(rest_);
      if (rest_.starts_with('{')) {
        take(1);
        braces_.push_back(font->second);
      }
    } else if (name == "begin" || name == "end") {
      // Matrices are alike whatever their brackets, but not a determinant.
      static const Regex environment(R"(^\{([pb]?matrix|array)\}(\{[lcr]+\})?)");
      take(first_match(environment, rest_).size());
      add(Token::Kind::symbol, name);
    } else if (named_letters.contains(name)) {
      add(Token::Kind::letter, name);
    } else {
      symbol(synonyms.contains(name) ? synonyms.at(name) : name);
    }
  }

  void punctuation(std::string_view mark) {
    if (mark == "," || mark == ";") return separator();
    if (mark == "{") braces_.push_back(Brace::group);
    if (mark == "}" && !braces_.empty()) {
      const Brace closed = braces_.back();
      braces_.pop_back();
      if (closed != Brace::group) return;
    }
    symbol(mark);
  }

  void symbol(std::string_view text) {
    if (text == "(" || text == "[" || text == "\\{" || text == "langle") ++open_brackets_;
    if (text == ")" || text == "]" || text == "\\}" || text == "rangle") --open_brackets_;
    add(Token::Kind::symbol, text);
  }

  std::string source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  std::vector<Brace> braces_;
  int open_brackets_ = 0;
};

}  // namespace

std::vector<Token> tokenize(std::string_view text) { return Tokenizer(text).run(); }

std::string_view standard_unit(std::string_view word) {
  static const std::map<std::string_view, std::string_view> units = [] {
    std::map<std::string_view, std::string_view> table;
    for (const std::vector<std::string_view>& names :
         std::vector<std::vector<std::string_view>>{{"mm", "millimeter", "millimetre"},
                                                    {"cm", "centimeter", "centimetre"},
                                                    {"m", "meter", "metre"},
                                                    {"km", "kilometer", "kilometre"},
                                                    {"in", "inch", "inches"},
                                                    {"ft", "foot", "feet"},
                                                    {"yd", "yard"},
                                                    {"mi", "mile", "mph"},
                                                    {"mg", "milligram"},
                                                    {"g", "gram"},
                                                    {"kg", "kilogram"},
                                                    {"lb", "pound"},
                                                    {"oz", "ounce"},
                                                    {"ml", "milliliter", "millilitre"},
                                                    {"l", "liter", "litre"},
                                                    {"s", "second"},
                                                    {"min", "minute"},
                                                    {"h", "hr", "hour"},
                                                    {"day"},
                                                    {"week"},
                                                    {"month"},
                                                    {"year"},
                                                    {"dollar"},
                                                    {"cent"},
                                                    {"am"},
                                                    {"pm"}}) {
      for (const std::string_view name : names) table.emplace(name, names[0]);
    }
    return table;
  }();
  if (word.size() > 2 && word.ends_with('s') && !units.contains(word)) word.remove_suffix(1);
  return units.contains(word) ? units.at(word) : "";
}

}  // namespace kvpress::detail::math
