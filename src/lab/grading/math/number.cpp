#include "grading/math/number.hpp"

#include <algorithm>
#include <map>
#include <random>

namespace kvpress::detail::math {
namespace {

constexpr uint64_t prime = 4'294'967'291;  // The product of two residues fits in 64 bits.
constexpr long double tolerance = 1e-9L;
constexpr long double rounding_error = 1e-17L;
constexpr int64_t largest_factorial = 1500;  // Larger ones soon overflow.

uint64_t residue_power(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent > 0; exponent /= 2, base = base * base % prime) {
    if (exponent % 2 == 1) result = result * base % prime;
  }
  return result;
}

template <class Operation>
Number pointwise(const Number& a, const Number& b, Operation operation) {
  Number result;
  std::ranges::transform(a.at, b.at, result.at.begin(), operation);
  return result;
}

bool is_close(Complex a, Complex b) {
  const long double size = std::max(std::abs(a), std::abs(b));
  return std::isfinite(std::abs(a - b)) && std::abs(a - b) <= tolerance * size;
}

bool is_real(Complex z) { return std::abs(z.imag()) <= tolerance * std::abs(z.real()); }

/// So that sin(pi) is 0, and not merely small.
Complex without_noise(Complex z, long double scale) { return std::abs(z) < rounding_error * scale ? 0 : z; }

/// Roots and logarithms of a negative number depend on the sign of its imaginary zero.
Complex principal(Complex z) { return z.imag() == 0 ? Complex(z.real()) : z; }

std::optional<int64_t> small_integer(const Number& n) {
  const std::optional<double> value = n.real_constant();
  if (!value || std::abs(*value) > 1e9 || *value != std::round(*value)) return std::nullopt;
  return static_cast<int64_t>(*value);
}

using Function = Complex (*)(Complex);

const std::map<std::string_view, Function>& functions() {
  static const std::map<std::string_view, Function> table{
      {"sin", [](Complex z) { return without_noise(std::sin(z), std::abs(z)); }},
      {"cos", [](Complex z) { return without_noise(std::cos(z), std::abs(z)); }},
      {"tan", [](Complex z) { return without_noise(std::tan(z), std::abs(z)); }},
      {"cot", [](Complex z) { return 1.0L / std::tan(z); }},
      {"sec", [](Complex z) { return 1.0L / std::cos(z); }},
      {"csc", [](Complex z) { return 1.0L / std::sin(z); }},
      {"arcsin", [](Complex z) { return std::asin(z); }},
      {"arccos", [](Complex z) { return std::acos(z); }},
      {"arctan", [](Complex z) { return std::atan(z); }},
      {"sinh", [](Complex z) { return std::sinh(z); }},
      {"cosh", [](Complex z) { return std::cosh(z); }},
      {"tanh", [](Complex z) { return std::tanh(z); }},
      {"exp", [](Complex z) { return std::exp(z); }},
      {"ln", [](Complex z) { return std::log(z); }},
      {"log", [](Complex z) { return std::log10(z); }},
      {"abs", [](Complex z) { return Complex(std::abs(z)); }},
      {"floor", [](Complex z) { return Complex(std::floor(static_cast<double>(z.real()))); }},
      {"ceil", [](Complex z) { return Complex(std::ceil(static_cast<double>(z.real()))); }}};
  return table;
}

}  // namespace

Number Number::constant(Complex value) {
  Number result;
  result.at.fill(value);
  return result;
}

Number Number::integer(uint32_t value) {
  Number result = constant(value);
  result.residue = value % prime;
  return result;
}

Number Number::variable(std::string_view name) {
  std::seed_seq seed(name.begin(), name.end());
  std::minstd_rand random(seed);
  Number result;
  for (size_t i = 0; i < points; ++i) {
    const long double fraction = static_cast<long double>(random()) / std::minstd_rand::max();
    result.at[i] = i + 1 < points ? (0.3L + fraction) * static_cast<long double>(1 + 3 * i) : -0.3L - 3 * fraction;
  }
  return result;
}

Number Number::decimal(std::string_view digits) {
  Number numerator = integer(0);
  Number denominator = integer(1);
  bool after_point = false;
  for (const char digit : digits) {
    if (digit == '.') {
      after_point = true;
      continue;
    }
    numerator = numerator * integer(10) + integer(digit - '0');
    if (after_point) denominator = denominator * integer(10);
  }
  Number result = numerator / denominator;
  if (numerator.at[0].real() >= 1e9L && denominator.at[0].real() >= 1e6L) result.residue.reset();
  return result;
}

bool Number::is_constant() const {
  return std::ranges::all_of(at, [&](Complex value) { return is_close(value, at[0]); });
}

std::optional<double> Number::real_constant() const {
  return is_constant() && is_real(at[0]) ? std::optional(static_cast<double>(at[0].real())) : std::nullopt;
}

Number operator-(const Number& a) {
  Number result;
  std::ranges::transform(a.at, result.at.begin(), std::negate());
  if (a.residue) result.residue = (prime - *a.residue) % prime;
  return result;
}

Number operator+(const Number& a, const Number& b) {
  Number result = pointwise(a, b, [](Complex x, Complex y) { return without_noise(x + y, std::abs(x)); });
  if (a.residue && b.residue) result.residue = (*a.residue + *b.residue) % prime;
  return result;
}

Number operator-(const Number& a, const Number& b) { return a + -b; }

Number operator*(const Number& a, const Number& b) {
  Number result = pointwise(a, b, std::multiplies());
  if (a.residue && b.residue) result.residue = *a.residue * *b.residue % prime;
  return result;
}

Number operator/(const Number& a, const Number& b) {
  Number result = pointwise(a, b, std::divides());
  if (a.residue && b.residue.value_or(0) != 0)
    result.residue = *a.residue * residue_power(*b.residue, prime - 2) % prime;
  return result;
}

Number power(const Number& base, const Number& exponent) {
  const std::optional<int64_t> whole = small_integer(exponent);
  if (!whole) {
    Number result = pointwise(base, exponent, [](Complex x, Complex y) { return std::pow(principal(x), y); });
    // A tiny power must not pass for zero.
    if (result.at[0] == 0.0L && base.at[0] != 0.0L) return Number::constant(NAN);
    return result;
  }
  Number result = Number::integer(1);
  Number square = base;
  for (int64_t rest = std::abs(*whole); rest > 0; rest /= 2, square = square * square) {
    if (rest % 2 == 1) result = result * square;
  }
  return *whole < 0 ? Number::integer(1) / result : result;
}

Number root(const Number& radicand, const Number& degree) {
  const bool is_odd = small_integer(degree).value_or(0) % 2 != 0;
  return pointwise(radicand, degree, [&](Complex x, Complex n) {
    return is_odd && is_real(x) && x.real() < 0 ? -std::pow(-x, 1.0L / n) : std::pow(principal(x), 1.0L / n);
  });
}

Number factorial(const Number& n) {
  const int64_t whole = small_integer(n).value_or(-1);
  if (whole < 0 || whole > largest_factorial)
    return pointwise(n, n, [](Complex x, Complex) { return Complex(std::tgamma(x.real() + 1)); });
  Number result = Number::integer(1);
  for (uint32_t factor = 2; factor <= whole; ++factor) result = result * Number::integer(factor);
  return result;
}

bool is_function(std::string_view name) { return functions().contains(name); }

Number call(std::string_view function, const Number& argument) {
  Number result;
  std::ranges::transform(argument.at, result.at.begin(), functions().at(function), principal);
  return result;
}

bool same(const Number& a, const Number& b) {
  if (a.residue && b.residue && a.residue != b.residue) return false;
  // Rules such as ln(x^2) = 2 ln(x) hold only where both sides are real.
  const bool last_point_counts = is_real(a.at.back()) && is_real(b.at.back());
  const size_t count = Number::points - (last_point_counts ? 0 : 1);
  return std::equal(a.at.begin(), a.at.begin() + count, b.at.begin(), is_close);
}

}  // namespace kvpress::detail::math
