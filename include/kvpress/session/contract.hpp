#pragma once

#include <kvpress/press/registry.hpp>

namespace kvpress {

/// A small model's shape: 3 layers, 4 query heads, 2 cache heads of 32 channels, and a hidden size of 96.
ModelInfo contract_model();

/// Runs the press that `spec` names on synthetic activations, and returns a line for each rule that it breaks: the
/// budget is met, order is kept, memory is freed, a ratio of 0 changes nothing, short inputs work, forks are
/// independent, runs repeat, protected tokens stay, a scorer writes into nothing that it is shown, and the spec
/// survives a round trip. A press with assets needs the `model` they fit.
std::vector<std::string> check_contract(const Registry& registry, std::string_view spec,
                                        const ModelInfo& model = contract_model());

}  // namespace kvpress
