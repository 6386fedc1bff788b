#include "cli/download.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::cli {
namespace {

bool is_offline() {
  const char* const value = std::getenv("HF_HUB_OFFLINE");
  const std::string setting = detail::to_lower(value != nullptr ? value : "");
  return setting == "1" || setting == "true" || setting == "yes" || setting == "on";
}

/// Runs a program without a shell, with all its output going to `output`. Empty if it could not be started.
std::optional<int> run(std::vector<std::string> arguments, int output) {
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) < 0) return std::nullopt;
  return status;
}

/// The last line that speaks of an error, else the last line.
std::string reason_in(std::FILE* log) {
  if (std::fseek(log, 0, SEEK_SET) != 0) return "its output was lost";
  std::string last;
  std::string error;
  for (std::array<char, 400> line{}; std::fgets(line.data(), line.size(), log) != nullptr;) {
    if (!detail::trim(line.data()).empty()) last = detail::trim(line.data());
    if (last.find("Error") != std::string::npos) error = last;
  }
  return error.empty() ? last : error;
}

}  // namespace

void download(const NotDownloaded& missing) {
  if (is_offline()) detail::fail("{} (HF_HUB_OFFLINE is set)", missing.what());
  std::vector<std::string> arguments{"hf", "download", missing.repository()};
  for (const char* const pattern : {"*.json", "*.safetensors", "*.jinja"})
    arguments.insert(arguments.end(), {"--include", pattern});
  for (const char* const pattern : {"*/*", "consolidated*"}) arguments.insert(arguments.end(), {"--exclude", pattern});

  const bool interactive = isatty(STDERR_FILENO) != 0;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> log(interactive ? nullptr : std::tmpfile(), std::fclose);
  const int output = log ? fileno(log.get()) : STDERR_FILENO;
  if (interactive) note("fetching " + missing.repository());
  std::optional<int> status = run(arguments, output);
  if (!status) {
    arguments[0] = KVPRESS_HF_PROGRAM;
    status = run(arguments, output);
  }
  if (!status) detail::fail("{}; the hf client comes with `pip install huggingface_hub`", missing.what());
  if (*status != 0) {
    detail::fail("{} is not a folder, and `hf download` could not fetch it{}", missing.repository(),
                 log ? ": " + reason_in(log.get()) : "");
  }
}

}  // namespace kvpress::cli
