#include "store/stored_specs.hpp"

#include <fmt/ranges.h>

#include <ranges>

namespace kvpress::detail {
namespace {

/// A part of a spec as one would type it: without the options that have their defaults.
std::string brief_spec(const SpecNode& node, const std::vector<PressDescription>& known) {
  const auto press = std::ranges::find(known, node.text, &PressDescription::name);
  const auto is_default = [&](const SpecNode& option) {
    return press != known.end() && std::ranges::any_of(press->parameters, [&](const auto& parameter) {
             return parameter.name == option.key && parameter.default_value == option.source;
           });
  };
  std::vector<std::string> parts;
  for (const SpecNode& item : node.items) {
    if (item.key.empty()) {
      parts.push_back(item.kind == SpecNode::call ? brief_spec(item, known) : std::string(item.source));
    } else if (!is_default(item)) {
      parts.push_back(fmt::format("{}={}", item.key, item.source));
    }
  }
  return parts.empty() ? node.text : fmt::format("{}({})", node.text, fmt::join(parts, ", "));
}

bool is_random(const SpecNode& press) {
  if (press.text == "random" || press.text == "random_control") return true;
  std::vector<const SpecNode*> inner;
  for (const SpecNode& item : press.items) {
    if (item.key.empty() && item.text != "none") inner.push_back(&item);
  }
  const bool edits = press.text == "attention_matching" || press.text == "merging" || press.text == "cam" ||
                     press.text.starts_with("critical_");
  return !edits && !inner.empty() && std::ranges::all_of(inner, [](const SpecNode* node) { return is_random(*node); });
}

}  // namespace

std::vector<const SpecNode*> nodes_of(const SpecNode& root) {
  std::vector nodes{&root};
  for (const SpecNode& item : root.items | std::views::reverse)
    std::ranges::copy(nodes_of(item), std::back_inserter(nodes));
  return nodes;
}

TypedSpec as_typed(const std::string& spec, const Registry& registry) {
  TypedSpec typed;
  SpecNode root = parse_spec(spec);
  const auto is_count = [](const SpecNode& item) { return item.key == "budget" || item.key == "target_size"; };
  for (const SpecNode& option : root.items) {
    if (option.key == "compression_ratio") typed.compression_ratio = option.value;
    if (is_count(option)) typed.budget = std::llround(option.value);
  }
  std::erase_if(root.items, [&](const SpecNode& item) { return item.key == "compression_ratio" || is_count(item); });
  typed.press = brief_spec(root, registry.describe());
  return typed;
}

bool is_random_control(const std::string& spec) { return is_random(parse_spec(spec)); }

}  // namespace kvpress::detail
