#include "support/program.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace kvpress::test {

Outcome run_program(const std::vector<std::string>& arguments, const std::string& input, const std::string& prelude) {
  const TemporaryFolder folder;
  write_bytes(folder / "in", input);
  const std::string script =
      "export HF_HUB_OFFLINE=1; exec <\"$0/in\" >\"$0/out\" 2>\"$0/err\"\n" + prelude + "\nexec \"$@\"";
  std::vector<std::string> command =
      std::vector<std::string>{"sh", "-c", script, folder.path(), binary_dir() / "bin/kvpress"} + arguments;
  std::vector<char*> pointers(command.size() + 1);
  std::ranges::transform(command, pointers.begin(), [](std::string& word) { return word.data(); });
  const pid_t child = fork();
  if (child == 0) _exit(execvp(pointers[0], pointers.data()));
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
