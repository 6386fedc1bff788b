#include "support/program.hpp"

#include <ATen/Parallel.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/models.hpp"

namespace kvpress::test {
namespace {

/// Neither a pool of threads nor a GPU survives a fork.
bool can_fork_commands() { return linked_commands != nullptr && at::get_num_threads() == 1 && cuda_devices().empty(); }

bool redirect(int stream, const std::filesystem::path& file, int flags) {
  return dup2(open(file.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR), stream) == stream;
}

/// Ends this process, which is a fork, as the command does. Its input and output are files in `streams`.
[[noreturn]] void become(Words command, bool is_linked, const TemporaryFolder& streams,
                         const std::filesystem::path& working_folder) noexcept {
  std::vector<char*> pointers(command.size() + 1);
  std::ranges::transform(command, pointers.begin(), [](std::string& word) { return word.data(); });
  if (!redirect(STDIN_FILENO, streams / "in", O_RDONLY) ||
      !redirect(STDOUT_FILENO, streams / "out", O_WRONLY | O_CREAT) ||
      !redirect(STDERR_FILENO, streams / "err", O_WRONLY | O_CREAT) || chdir(working_folder.c_str()) != 0)
    std::abort();
  setenv("HF_HUB_OFFLINE", "1", /*replace=*/1);
  const int status = is_linked ? linked_commands(static_cast<int>(command.size()), pointers.data())
                               : execvp(pointers[0], pointers.data());
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

Outcome run_program(const Words& arguments, const std::string& input, const std::string& prelude,
                    const std::filesystem::path& working_folder) {
  const TemporaryFolder folder;
  write_bytes(folder / "in", input);
  const bool is_linked = prelude.empty() && can_fork_commands();
  const Words shell{"sh", "-c", prelude + "\nexec \"$@\"", folder.path()};
  const Words command = (is_linked ? Words() : shell) + Words{binary_dir() / "bin/kvpress"} + arguments;
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) become(command, is_linked, folder, working_folder);
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_bytes(folder / "out"), read_bytes(folder / "err")};
}

std::string output_of(const std::vector<std::string>& arguments, const std::string& input, const std::string& prelude) {
  const Outcome outcome = run_program(arguments, input, prelude);
  CAPTURE(arguments, outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome.out;
}

void check_refused(const std::vector<std::string>& arguments, const std::string& cause, const std::string& input) {
  const Outcome outcome = run_program(arguments, input);
  CAPTURE(arguments, outcome.err);
  CHECK(outcome.status == 2);
  CHECK(outcome.out.empty());
  CHECK(std::ranges::count(outcome.err, '\n') == 1);
  CHECK_THAT(outcome.err, Catch::Matchers::ContainsSubstring(cause));
}

std::vector<std::string> operator+(std::vector<std::string> arguments, const std::vector<std::string>& more) {
  arguments.insert(arguments.end(), more.begin(), more.end());
  return arguments;
}

}  // namespace kvpress::test
