#pragma once

#include <concepts>
#include <kvpress/core/budget.hpp>
#include <kvpress/core/error.hpp>
#include <kvpress/core/model_info.hpp>
#include <kvpress/press/activations.hpp>
#include <kvpress/press/option.hpp>
#include <memory>
#include <typeinfo>

namespace kvpress {

class BatchedPress;
class Layer;
class Runner;
namespace detail {
struct LayerAccess;
}  // namespace detail

/// A press was given a budget, or a kind of budget, that it has no use for.
class TakesNoBudget : public InputError {
 public:
  using InputError::InputError;
};

/// A method of compression. Derive from Press<> or ScorerPress<>, which supply the name, the options and copying.
///
/// A press in use is immutable and may serve many threads. Whatever belongs to a sequence lives in its Layer.
class BasePress {
 public:
  static constexpr std::string_view kind = "a press";

  virtual ~BasePress();

  virtual Schedule schedule() const { return {}; }
  /// By default, what the inner presses need.
  virtual Needs needs() const;
  /// Whether it must see a document, a turn or a chunk whole and uncompressed, and so can act on each only once.
  bool needs_whole_context() const { return needs().every_token || schedule().whole_context; }

  /// Called after each layer's attention, in the phases that schedule() names.
  virtual void after_attention(Layer& /*layer*/) const {}
  /// Called once the whole context is in, if schedule().whole_context.
  virtual void after_context(Runner& /*runner*/) const {}
  /// Called before after_attention(), to take note of new entries. By default it passes on to the inner presses.
  virtual void observe(Layer& layer) const;

  /// Throws an InputError if the options make no sense together. Ranges and inner presses are already checked.
  virtual void validate() const {}
  /// Called on a fresh copy before it meets `model`: the place to load assets and check them against it.
  virtual void prepare(const ModelInfo& /*model*/) {}
  /// Called on a fresh copy with the caller's budget. By default a press takes none.
  virtual void set_budget(Budget budget);
  /// The budget that this press aims for, if it has one.
  virtual std::optional<Budget> target() const { return std::nullopt; }

  /// Raise it when the same options come to give other results, so that stored ones are not taken for its own.
  virtual int64_t revision() const { return 0; }

  /// What can take the generated tokens of a whole batch at once on a GPU, or null.
  virtual const BatchedPress* batched() const { return nullptr; }

  virtual std::string_view press_name() const = 0;
  virtual std::vector<Option> list_options() = 0;
  virtual std::unique_ptr<BasePress> clone() const = 0;

 protected:
  BasePress() = default;
  BasePress(const BasePress&) = default;
  BasePress& operator=(const BasePress&) = default;

  /// Throws an InputError that names this press.
  [[noreturn]] void refuse(const std::string& reason) const;
  void require_one_of(std::string_view option, const std::string& value,
                      const std::vector<std::string_view>& allowed) const;
  /// For a prepare() whose assets have one shape for all layers: refuses a model whose layers differ.
  HeadShape common_shape(const ModelInfo& model) const;
  /// For a set_budget() that has no use for a count.
  double ratio_of(Budget budget) const;
  /// For a promise that a subclass, which may override anything, must not inherit.
  template <class Class>
  bool is_exactly() const {
    return typeid(*this) == typeid(Class);
  }
  const std::vector<const BasePress*>& inner_presses() const { return inner_; }

 private:
  friend class detail::HandleBase;
  friend struct detail::LayerAccess;

  // Set when a handle takes the press.
  std::string spec_;
  std::vector<const BasePress*> inner_;
};

namespace detail {

class HandleBase {
 public:
  /// False for `none`.
  explicit operator bool() const { return press_ != nullptr; }
  /// With every default filled in. Parsing it gives an equal press.
  std::string spec() const { return press_ ? press_->spec_ : "none"; }

  /// Validates `press` and makes it this handle's.
  void reset(std::unique_ptr<BasePress> press);
  void bind(const std::shared_ptr<const ModelInfo>& model);
  void rebudget(Budget budget);
  const BasePress* get() const { return press_.get(); }

 protected:
  HandleBase(std::string_view kind, bool (*accepts)(const BasePress*)) : kind_(kind), accepts_(accepts) {}

  std::shared_ptr<const BasePress> press_;
  std::shared_ptr<const ModelInfo> model_;

 private:
  std::string_view kind_;
  bool (*accepts_)(const BasePress*);
};

}  // namespace detail

/// A validated, immutable press of some kind, or none. Cheap to copy.
template <class Kind>
class Handle : public detail::HandleBase {
 public:
  Handle()
      : HandleBase(Kind::kind, [](const BasePress* press) { return dynamic_cast<const Kind*>(press) != nullptr; }) {}
  template <std::derived_from<Kind> Concrete>
  Handle(const Concrete& press) : Handle() {
    reset(press.clone());
  }
  /// Throws if `other` turns out to hold a press of another kind.
  template <class Other>
  Handle(const Handle<Other>& other) : Handle() {
    if (other) reset(other->clone());
  }

  const Kind& operator*() const { return static_cast<const Kind&>(*press_); }
  const Kind* operator->() const { return &**this; }

  /// A copy that aims for `budget`.
  Handle with(Budget budget) const {
    Handle copy = *this;
    copy.rebudget(budget);
    return copy;
  }

  /// A copy whose assets are loaded for `model`. A Session does this itself, unless it is already done.
  Handle bound_to(const std::shared_ptr<const ModelInfo>& model) const {
    Handle copy = *this;
    copy.bind(model);
    return copy;
  }
};

using AnyPress = Handle<BasePress>;

/// The adapter between a press's class and the virtual interface `Base`. `Derived` has a `static constexpr name`, and
/// may have a `summary` and a `static void options(auto& self, auto&& option)` that calls
/// `option(name, field, help[, range])` for each parameter.
template <class Derived, std::derived_from<BasePress> Base = BasePress>
class Press : public Base {
 public:
  AnyPress with(Budget wanted) const { return AnyPress(static_cast<const Derived&>(*this)).with(wanted); }

  std::string_view press_name() const override { return Derived::name; }

  std::unique_ptr<BasePress> clone() const override {
    return std::make_unique<Derived>(static_cast<const Derived&>(*this));
  }

  std::vector<Option> list_options() override {
    std::vector<Option> list;
    auto add = [&list](std::string_view option_name, auto& field, std::string_view help, Range range = {}) {
      list.push_back({option_name, &field, help, range});
    };
    auto& self = static_cast<Derived&>(*this);
    if constexpr (requires { Base::budget_options(self, add); }) Base::budget_options(self, add);
    if constexpr (requires { Derived::options(self, add); }) Derived::options(self, add);
    return list;
  }
};

}  // namespace kvpress
