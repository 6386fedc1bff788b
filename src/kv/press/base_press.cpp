#include <fmt/ranges.h>

#include <kvpress/press/base_press.hpp>

#include "core/fail.hpp"
#include "press/options.hpp"

namespace kvpress {

BasePress::~BasePress() = default;

Needs BasePress::needs() const {
  Needs all;
  for (const BasePress* const press : inner_) all.include(press->needs());
  return all;
}

void BasePress::observe(Layer& layer) const {
  for (const BasePress* const press : inner_) press->observe(layer);
}

void BasePress::set_budget(Budget /*budget*/) {
  detail::fail<TakesNoBudget>("{} takes no compression ratio or budget; its own parameters decide what it evicts",
                              press_name());
}

HeadShape BasePress::common_shape(const ModelInfo& model) const {
  for (int64_t layer = 1; layer < std::ssize(model.layers); ++layer) {
    if (model.shape_of(layer) != model.shape_of(0))
      refuse(fmt::format("its assets have the same heads in all layers, but layers 0 and {} differ in theirs", layer));
  }
  return model.layers.empty() ? HeadShape() : model.shape_of(0);
}

double BasePress::ratio_of(Budget budget) const {
  if (!budget.as_ratio()) detail::fail<TakesNoBudget>("{} takes a compression ratio, not a budget", press_name());
  return *budget.as_ratio();
}

void BasePress::require_one_of(std::string_view option, const std::string& value,
                               const std::vector<std::string_view>& allowed) const {
  if (std::ranges::count(allowed, value) == 0)
    refuse(fmt::format("{} must be one of {}, but got {:?}", option, allowed, value));
}

void BasePress::refuse(const std::string& reason) const { detail::fail("{}: {}", press_name(), reason); }

namespace detail {

void HandleBase::reset(std::unique_ptr<BasePress> press) {
  model_.reset();
  if (!press) return press_.reset();
  const std::string_view name = press->press_name();
  if (!accepts_(press.get())) fail("expected {}, but {} is not one", kind_, name);

  std::vector<std::string> parts;
  std::vector<std::string> settings;
  press->inner_.clear();
  for (const Option& option : press->list_options()) {
    check_range(name, option);
    for (const HandleBase* const inner : handles_of(option)) {
      if (*inner) press->inner_.push_back(inner->get());
      // A wrapper that holds AnyPress decides for itself what none means.
      if (!*inner && inner->kind_ != BasePress::kind)
        fail("{}: {} must be {}, as in {}(knorm)", name, option.name, inner->kind_, name);
    }
    const std::string value = format_value(option);
    if (value.empty()) continue;
    is_for_presses(option) ? parts.push_back(value) : settings.push_back(fmt::format("{}={}", option.name, value));
  }
  parts.insert(parts.end(), settings.begin(), settings.end());
  press->spec_ = parts.empty() ? std::string(name) : fmt::format("{}({})", name, fmt::join(parts, ", "));
  press->target();  // Throws if it has two.
  press->validate();
  press_ = std::move(press);
}

void HandleBase::bind(const std::shared_ptr<const ModelInfo>& model) {
  if (!press_ || model_ == model) return;
  std::unique_ptr<BasePress> copy = press_->clone();
  copy->inner_.clear();
  for (const Option& option : copy->list_options()) {
    for (HandleBase* const inner : handles_of(option)) {
      inner->bind(model);
      if (*inner) copy->inner_.push_back(inner->get());
    }
  }
  copy->prepare(*model);
  press_ = std::move(copy);
  model_ = model;
}

void HandleBase::rebudget(Budget budget) {
  if (!press_) return;
  std::unique_ptr<BasePress> copy = press_->clone();
  copy->set_budget(budget);
  reset(std::move(copy));
}

}  // namespace detail
}  // namespace kvpress
