#include <fmt/format.h>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"

namespace kvpress::cli {
namespace {

class Presses {
 public:
  void add_flags(CLI::App& app) {
    plugins_.add_to(app);
    app.add_flag("--json", json_, "Print one JSON line for each press");
  }

  void run() const {
    for (const PressDescription& press : plugins_.registry().describe()) json_ ? show_json(press) : show(press);
  }

 private:
  static void show_json(const PressDescription& press) {
    OrderedJson parameters = OrderedJson::array();
    for (const auto& [name, value, help] : press.parameters)
      parameters.push_back({{"name", name}, {"default", value}, {"help", help}});
    print_json({{"name", press.name}, {"summary", press.summary}, {"parameters", parameters}});
  }

  static void show(const PressDescription& press) {
    print(fmt::format("{}{}{}\n", press.name, press.summary.empty() ? "" : ": ", press.summary));
    for (const auto& [name, value, help] : press.parameters) {
      const std::string shown = value.substr(0, value.starts_with('"') ? value.size() : value.find('('));
      print(fmt::format("    {:<36} {}\n", shown.empty() ? name : fmt::format("{}={}", name, shown), help));
    }
  }

  PluginFlags plugins_;
  bool json_ = false;
};

}  // namespace

void add_presses(CLI::App& program) {
  add_command<Presses>(program, "presses", "List the presses and their parameters");
}

}  // namespace kvpress::cli
