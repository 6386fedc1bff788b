#include "cli/host/downloader.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

// Clients before 1.0 obey only the last --include, and later ones take only one pattern after it. So one pattern spells
// all of .json, .jinja and .safetensors.
constexpr const char* settings_and_weights = "*.[js][sia][onf]*[nas]";

std::string environment_text(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// The variable that forbids downloads, if one does.
std::optional<std::string> offline_switch() {
  const char* const name = environment_text("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  const std::string setting = to_lower(environment_text(name));
  if (setting == "1" || setting == "true" || setting == "yes" || setting == "on") return name;
  return std::nullopt;
}

std::string hf_program(const std::string& preferred) {
  if (std::string chosen = environment_text("KVPRESS_HF_PROGRAM"); !chosen.empty()) return chosen;
  return access(preferred.c_str(), X_OK) == 0 ? preferred : "hf";
}

/// Runs a program without a shell, with all its output going to `output`. Empty if it could not be started.
std::optional<int> run_client(std::vector<std::string> arguments, int output) {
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
    if (!trim(line.data()).empty()) last = trim(line.data());
    if (last.find("Error") != std::string::npos) error = last;
  }
  return error.empty() ? last : error;
}

}  // namespace

void Downloader::download(const NotDownloaded& missing) const {
  if (const auto name = offline_switch()) fail("{} ({} is set)", missing.what(), *name);
  const std::string& repository = missing.repository();
  const std::string client = hf_program(preferred_client);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> log(terminal ? nullptr : std::tmpfile(), std::fclose);
  if (terminal) note("fetching " + repository);
  const std::optional<int> status = run_client({client, "download", repository, "--include", settings_and_weights,
                                                "--exclude", "*/*", "--exclude", "consolidated*"},
                                               log ? fileno(log.get()) : terminal.value_or(STDERR_FILENO));
  if (status == 0) return;
  const std::string failure =
      status ? "`hf download` could not fetch it" + (log ? ": " + reason_in(log.get()) : "")
             : client + " could not be run; the hf client comes with `pip install huggingface_hub`";
  fail("{} is neither a folder nor whole in the Hugging Face cache, and {}", repository, failure);
}

void Downloader::refuse_incomplete(const NotDownloaded& missing) {
  if (missing.missing_file().empty())
    fail("`hf download` did not put {} into the Hugging Face cache", missing.repository());
  fail("{} has no {}, even after a download; other formats are not read", missing.repository(), missing.missing_file());
}

}  // namespace kvpress::detail
