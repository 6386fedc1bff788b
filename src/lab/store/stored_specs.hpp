#pragma once

#include <kvpress/press/registry.hpp>

// What reports read from the specs that results store, without building their presses.
namespace kvpress::detail {

/// A spec taken apart as one would type it.
struct TypedSpec {
  std::string press;  ///< Without the budget, and without the options that have their defaults
  std::optional<double> compression_ratio;
  std::optional<int64_t> budget;  ///< Or a decoding press's target_size
};

TypedSpec as_typed(const std::string& spec, const Registry& registry);

/// Whether a random scorer makes all of the press's choices, and nothing makes up for them.
bool is_random_control(const std::string& spec);

}  // namespace kvpress::detail
