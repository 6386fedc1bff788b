#pragma once

// LibTorch has a CHECK macro too, so Catch2 must come after it.
#include <ATen/ATen.h>

#include <catch2/catch_all.hpp>
#include <kvpress/core/error.hpp>

/// Checks that `expression` throws a kvpress::InputError whose message contains `cause`.
#define CHECK_REFUSED(expression, cause)                \
  CHECK_THROWS_MATCHES(expression, kvpress::InputError, \
                       Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(cause)))
