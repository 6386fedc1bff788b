#include <kvpress/session/contract.hpp>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"

namespace kvpress::cli {
namespace {

class Check {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("--press", specs_, "One or more specs; by default each press that the plugins add");
    plugins_.add_to(app);
    app.add_option("--model,--model-name", model_.setup.model,
                   "Check with this model's shape, for a press that has assets");
    app.add_flag("--json", json_, "Print one JSON line for each press");
  }

  void run() {
    const Registry registry = plugins_.registry();
    if (specs_.empty()) specs_ = added_presses(registry);
    if (specs_.empty()) detail::fail("give a --press, or a --plugin that adds one");
    std::vector<AnyPress> presses;
    for (const std::string& spec : specs_) presses.push_back(registry.make(spec));
    const ModelInfo shape = shape_for(presses);

    size_t broken = 0;
    for (const std::string& spec : specs_) {
      const std::vector<std::string> faults = check_contract(registry, spec, shape);
      broken += faults.empty() ? 0 : 1;
      show(spec, faults);
    }
    if (broken > 0) detail::fail<Error>("the contract is broken by {} of {} checked", broken, specs_.size());
  }

 private:
  static std::vector<std::string> added_presses(const Registry& registry) {
    const std::vector<PressDescription> built_in = builtin_presses().describe();
    std::vector<std::string> names;
    for (const PressDescription& press : registry.describe()) {
      if (std::ranges::count(built_in, press.name, &PressDescription::name) == 0) names.push_back(press.name);
    }
    return names;
  }

  /// Assets that do not fit it are bad input, and no fault of their press.
  ModelInfo shape_for(std::span<const AnyPress> presses) const {
    if (!model_.setup.model.empty()) {
      const Model model = model_.load_model();
      for (const AnyPress& press : presses) bind_press(press, model);
      return *model.info();
    }
    const auto small = std::make_shared<const ModelInfo>(contract_model());
    try {
      for (const AnyPress& press : presses) press.bound_to(small);
    } catch (const InputError& error) {
      detail::fail("{}; a press with assets needs the --model that they are for", error.what());
    }
    return *small;
  }

  void show(const std::string& spec, const std::vector<std::string>& faults) const {
    if (json_) return print_json({{"press", spec}, {"faults", faults}});
    print(printable(spec) + (faults.empty() ? ": ok\n" : ": FAILED\n"));
    for (const std::string& fault : faults) print("    " + printable(fault) + "\n");
  }

  PluginFlags plugins_;
  ModelFlags model_;
  std::vector<std::string> specs_;
  bool json_ = false;
};

}  // namespace

void add_check(CLI::App& program) {
  add_command<Check>(program, "check", "Check that presses keep the contract, on synthetic activations");
}

}  // namespace kvpress::cli
