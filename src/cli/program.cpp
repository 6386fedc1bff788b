#include "cli/program.hpp"

#include "cli/command.hpp"
#include "cli/terminal.hpp"
#include "core/suggest.hpp"

namespace kvpress::cli {
namespace {

constexpr int bad_input = 2;

/// Respells --mem_len as --mem-len. A value that only looks like a flag stays as it is.
std::vector<std::string> with_dashes(const CLI::App& program, std::vector<std::string> arguments) {
  std::vector<std::string> names;
  const CLI::App* command = nullptr;
  for (const CLI::App* const candidate : program.get_subcommands({})) {
    names.push_back(candidate->get_name());
    if (!arguments.empty() && arguments[0] == names.back()) command = candidate;
  }
  if (command == nullptr && !arguments.empty() && !arguments[0].starts_with('-')) {
    throw InputError("unknown command '" + arguments[0] + "'" + detail::suggest(arguments[0], names));
  }
  for (size_t i = 1; command != nullptr && i < arguments.size(); ++i) {
    if (!arguments[i].starts_with("--") || arguments[i] == "--") continue;
    std::string flag = arguments[i].substr(0, arguments[i].find('='));
    std::ranges::replace(flag, '_', '-');
    const CLI::Option* const option = command->get_option_no_throw(flag);
    if (option == nullptr) {
      std::vector<std::string> flags;
      for (const CLI::Option* const known : command->get_options()) flags.push_back(known->get_name());
      throw InputError("unknown flag " + flag + detail::suggest(flag, flags));
    }
    const bool value_follows = flag.size() == arguments[i].size() && option->get_items_expected_min() > 0;
    arguments[i].replace(0, flag.size(), flag);
    i += value_follows ? 1 : 0;
  }
  std::ranges::reverse(arguments);  // As CLI11 takes them.
  return arguments;
}

std::string explain(const std::exception& error) {
  const std::string message = error.what();
  // LibTorch has no class for the CPU's failure to allocate.
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr || message.find("can't allocate memory") != message.npos)
    return "out of memory; give the process more, or give it a smaller input, batch or model";
  return message.substr(0, message.find('\n'));  // LibTorch appends a backtrace.
}

}  // namespace

int run(int argc, char** argv) {
  CLI::App program("Compresses the KV cache of language models, and really frees the memory.", "kvpress");
  program.set_version_flag("--version", "kvpress " KVPRESS_VERSION);
  program.require_subcommand(1);
  for (const auto add : {add_generate, add_chat, add_serve, add_demo, add_presses, add_check, add_bench, add_eval,
                         add_inspect, add_profile, add_teacher, add_student, add_score, add_doctor})
    add(program);
  try {
    program.parse(with_dashes(program, {argv + 1, argv + argc}));
    return 0;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return program.exit(error);
    note(std::string("error: ") + error.what() + " (see --help)");
    return bad_input;
  } catch (const InputError& error) {
    note(std::string("error: ") + error.what());
    return bad_input;
  } catch (const std::exception& error) {
    note("error: " + explain(error));
    return 1;
  }
}

}  // namespace kvpress::cli
