#pragma once

#include <filesystem>
#include <functional>
#include <kvpress/press/base_press.hpp>

namespace kvpress {

struct PressDescription {
  struct Parameter {
    std::string name;
    std::string default_value;  ///< As in a spec; empty if there is none.
    std::string help;
  };

  std::string name;
  std::string summary;
  std::vector<Parameter> parameters;
  /// As its factory makes it, for bindings that need its class or its options' types. It has not been validated.
  std::shared_ptr<const BasePress> prototype;
};

/// Builds presses from specs such as `adakv(snapkv(window_size=32), alpha_safeguard=0.2)`.
class Registry {
 public:
  template <std::derived_from<BasePress> Concrete>
  void add() {
    std::string_view summary;
    if constexpr (requires { Concrete::summary; }) summary = Concrete::summary;
    add_factory(Concrete::name, summary, []() -> std::unique_ptr<BasePress> { return std::make_unique<Concrete>(); });
  }
  /// Like add(), for a factory with state, such as one that calls into another language. The registry keeps a copy.
  /// Each call must return a new press whose own name is `name`. Names ignore case and underscores, and may not be
  /// taken twice.
  void add_factory(std::string_view name, std::string_view summary,
                   std::function<std::unique_ptr<BasePress>()> factory);

  /// Adds the presses of a shared library made with KVPRESS_PLUGIN, which then stays loaded. One built against another
  /// kvpress, LibTorch or C++ ABI is refused before any of its code runs.
  void load_plugin(const std::filesystem::path& file);

  /// `budget` goes before the outermost press's own. A spec may be 64 KiB long and nested 32 levels deep.
  AnyPress make(std::string_view spec, std::optional<Budget> budget = {}) const;

  /// Sorted by name.
  std::vector<PressDescription> describe() const;

 private:
  struct Entry {
    std::string name;
    std::string summary;
    std::function<std::unique_ptr<BasePress>()> factory;

    std::unique_ptr<BasePress> make() const;
  };
  class Builder;

  std::vector<Entry> entries_;
};

}  // namespace kvpress
