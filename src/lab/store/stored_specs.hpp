#pragma once

#include <kvpress/press/registry.hpp>

#include "press/spec.hpp"

// What can be read from a spec without building its press.
namespace kvpress::detail {

/// `root` and all within it. Each comes before its own items, and the last of those first.
std::vector<const SpecNode*> nodes_of(const SpecNode& root);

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
