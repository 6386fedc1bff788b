#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress::detail {

/// A press for each scorer or selector within `press`, itself included. Each runs that one alone, and throws if it
/// writes into the cache or the activations. Only a float32 cache shows that, as the other types are read as copies.
std::vector<AnyPress> read_only_checks(const AnyPress& press);

}  // namespace kvpress::detail
