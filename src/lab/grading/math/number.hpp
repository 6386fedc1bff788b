#pragma once

#include <array>
#include <complex>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kvpress::detail::math {

using Complex = std::complex<long double>;

/// What an expression is worth at a few fixed values of its variables. Equivalent expressions agree at all of them,
/// so they can be compared without algebra.
struct Number {
  /// Variables are negative at the last point, which tells |x| from x.
  static constexpr size_t points = 4;

  std::array<Complex, points> at{};
  /// A rational number also has its residue modulo a prime, which tells 2^100 from 2^100 - 1.
  std::optional<uint64_t> residue;

  static Number integer(uint32_t value);
  static Number constant(Complex value);
  static Number variable(std::string_view name);
  /// Digits, with or without a point. Ten or more significant digits with a fraction count as rounded.
  static Number decimal(std::string_view digits);

  bool is_constant() const;
  std::optional<double> real_constant() const;
};

Number operator-(const Number& a);
Number operator+(const Number& a, const Number& b);
Number operator-(const Number& a, const Number& b);
Number operator*(const Number& a, const Number& b);
Number operator/(const Number& a, const Number& b);
Number power(const Number& base, const Number& exponent);
/// An odd root of a negative number is the real one.
Number root(const Number& radicand, const Number& degree);
Number factorial(const Number& n);

/// sin, ln, abs, floor and so on.
bool is_function(std::string_view name);
Number call(std::string_view function, const Number& argument);

/// To nine digits, and exactly if both are rational. Nothing equals an undefined value.
bool same(const Number& a, const Number& b);

}  // namespace kvpress::detail::math
