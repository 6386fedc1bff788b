#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <kvpress/core/error.hpp>

/// Checks that `expression` throws a kvpress::InputError whose message contains `cause`.
#define CHECK_REFUSED(expression, cause)                \
  CHECK_THROWS_MATCHES(expression, kvpress::InputError, \
                       Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(cause)))
