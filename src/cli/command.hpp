#pragma once

#include <CLI/CLI.hpp>
#include <kvpress/kvpress.hpp>

#include "core/json.hpp"

namespace kvpress::cli {

using detail::OrderedJson;

/// Adds a subcommand. `Command` has `void add_flags(CLI::App&)` and `void run()`.
template <class Command>
void add_command(CLI::App& program, const std::string& name, const std::string& summary) {
  const auto command = std::make_shared<Command>();
  CLI::App& app = *program.add_subcommand(name, summary);
  command->add_flags(app);
  app.callback([command] { command->run(); });
}

void add_generate(CLI::App& program);
void add_chat(CLI::App& program);
void add_serve(CLI::App& program);
void add_demo(CLI::App& program);
void add_presses(CLI::App& program);
void add_check(CLI::App& program);
void add_bench(CLI::App& program);
void add_eval(CLI::App& program);
void add_inspect(CLI::App& program);
void add_profile(CLI::App& program);
void add_teacher(CLI::App& program);
void add_student(CLI::App& program);
void add_score(CLI::App& program);
void add_doctor(CLI::App& program);

}  // namespace kvpress::cli
