#include "session/read_only_check.hpp"

#include "core/fail.hpp"
#include "press/options.hpp"

namespace kvpress::detail {
namespace {

std::map<std::string, at::Tensor> copies_of_inputs(const Layer& layer) {
  const LayerView all = layer.views().front();
  const Activations& now = layer.activations();
  std::map<std::string, at::Tensor> tensors{{"the cache's keys", all.keys()},
                                            {"the cache's values", all.values()},
                                            {"the step's queries", now.queries},
                                            {"the step's keys", now.keys},
                                            {"the step's values", now.values},
                                            {"the hidden states", now.hidden_states},
                                            {"the output projection", now.output_projection}};
  std::erase_if(tensors, [](const auto& entry) { return !entry.second.defined(); });
  for (auto& entry : tensors) entry.second = entry.second.clone();
  return tensors;
}

struct ReadOnlyCheck : Press<ReadOnlyCheck> {
  static constexpr std::string_view name = "read_only_check";
  AnySelector press;

  static void options(auto& self, auto&& option) { option("press", self.press, "the press to watch"); }

  void observe(Layer& layer) const override {
    const std::map<std::string, at::Tensor> before = copies_of_inputs(layer);
    press->observe(layer);
    const at::Tensor scores = press->select(layer, Budget::ratio(0.5)).scores.clone();
    if (press->needs().has_tally() && !scores.equal(press->select(layer, Budget::ratio(0.5)).scores))
      fail<Error>("{} changes its tally outside update()", press->press_name());
    for (const auto& [what, after] : copies_of_inputs(layer)) {
      if (!after.equal(before.at(what))) fail<Error>("{} writes into {}", press->press_name(), what);
    }
  }
};

void add_checks(const BasePress& press, std::vector<AnyPress>& checks) {
  if (dynamic_cast<const Selector*>(&press) != nullptr) {
    ReadOnlyCheck check;
    check.press.reset(press.clone());
    checks.emplace_back(check);
    return;  // It calls its inner ones itself.
  }
  const std::unique_ptr<BasePress> copy = press.clone();
  for (const Option& option : copy->list_options()) {
    for (const HandleBase* const inner : handles_of(option)) {
      if (*inner) add_checks(*inner->get(), checks);
    }
  }
}

}  // namespace

std::vector<AnyPress> read_only_checks(const AnyPress& press) {
  std::vector<AnyPress> checks;
  if (press) add_checks(*press, checks);
  return checks;
}

}  // namespace kvpress::detail
