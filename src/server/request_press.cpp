#include "server/request_press.hpp"

#include <kvpress/presses/builtin.hpp>

#include "core/fail.hpp"
#include "store/stored_specs.hpp"

namespace kvpress::server {
namespace {

using detail::fail;
using detail::SpecNode;

constexpr size_t most_spec_bytes = 1024;
constexpr int64_t most_presses_in_spec = 4;

struct Bounds {
  double lowest;
  double highest;
};

/// Small pieces mean many passes, and large windows and sketches mean large ones.
Bounds bounds_of(std::string_view option) {
  constexpr double any = std::numeric_limits<double>::infinity();
  static const std::map<std::string_view, Bounds> special{
      {"budget", {0, any}},           {"target_size", {0, any}},           {"seed", {-any, any}},
      {"threshold", {-any, any}},     {"block_size", {16, 4096}},          {"chunk_length", {16, 4096}},
      {"chunk_size", {64, 4096}},     {"compression_interval", {8, 4096}}, {"kernel_size", {0, 64}},
      {"sketch_dimension", {0, 256}}, {"merge_budget", {0, 256}}};
  const auto found = special.find(option);
  return found != special.end() ? found->second : Bounds{-4096, 4096};
}

bool names_a_place(std::string_view option) { return option.ends_with("path") || option.ends_with("folder"); }

}  // namespace

RequestPresses::RequestPresses(AnyPress by_default) : by_default_(std::move(by_default)), registry_(builtin_presses()) {
  for (const PressDescription& press : registry_.describe()) {
    if (std::ranges::none_of(press.parameters, names_a_place, &PressDescription::Parameter::name)) continue;
    reading_files_.insert({detail::fold_name(press.name), detail::fold_name(press.name) + "press"});
  }
}

/// It checks the text, because even making a press can tell whether a file exists.
AnyPress RequestPresses::make_checked(const std::string& spec) const {
  if (spec.size() > most_spec_bytes) fail("a request's spec may have {} bytes", most_spec_bytes);
  const SpecNode root = detail::parse_spec(spec);
  int64_t presses = 0;
  for (const SpecNode* const node : detail::nodes_of(root)) {
    if (node->kind == SpecNode::number) {
      const auto [lowest, highest] = bounds_of(node->key);
      if (!(node->value >= lowest && node->value <= highest))
        fail("in a request, {} must be from {} to {}", node->key.empty() ? "a number" : node->key, lowest, highest);
    } else if (node->kind == SpecNode::call) {
      if (reading_files_.contains(detail::fold_name(node->text)))
        fail("{} reads a file, so it can only be the server's own --press", node->text);
      const bool is_press = node->key.empty() || node->key.find("press") != std::string::npos;
      if (is_press && ++presses > most_presses_in_spec) fail("a request may combine {} presses", most_presses_in_spec);
    }
  }
  return registry_.make(spec);
}

AnyPress RequestPresses::make(const Field& request) const {
  const auto as_field = [](const Field& field, const auto& work) -> AnyPress {
    try {
      return work();
    } catch (const InputError& error) {
      field.refuse(fmt::format("is refused: {}", error.what()));
    }
  };
  AnyPress press = by_default_;
  if (const Field field = request["press"]) {
    const std::string& spec = field.text();
    press = as_field(field, [&] { return make_checked(spec); });
  }
  const Field field = request["compression_ratio"];
  if (!field) return press;
  const double ratio = field.number();
  if (!press && ratio != 0) field.refuse("needs a press, and neither the request nor the server has one");
  return press ? as_field(field, [&] { return press.with(Budget::ratio(ratio)); }) : press;
}

}  // namespace kvpress::server
