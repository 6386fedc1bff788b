#include "sweep/sweep_runs.hpp"

#include <ATen/Parallel.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/program.hpp"

namespace kvpress::test {

Outcome run_quickly(const Words& arguments) {
  // Neither a pool of threads nor a GPU survives a fork.
  if (at::get_num_threads() > 1 || !device().is_cpu() || !cuda_devices().empty()) return run_program(arguments);
  const TemporaryFolder folder;
  Words words = Words{"kvpress"} + arguments;
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    setenv("HF_HUB_OFFLINE", "1", /*replace=*/1);
    const bool is_redirected = std::freopen((folder / "out").c_str(), "w", stdout) != nullptr &&
                               std::freopen((folder / "err").c_str(), "w", stderr) != nullptr;
    const int status = is_redirected ? cli::run(static_cast<int>(pointers.size()), pointers.data()) : EXIT_FAILURE;
    std::fflush(nullptr);
    _exit(status);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_bytes(folder / "out"), read_bytes(folder / "err")};
}

void check_refused_quickly(const Words& arguments, const std::string& cause) {
  const Outcome outcome = run_quickly(arguments);
  CAPTURE(arguments, outcome.err);
  CHECK((outcome.status == 2 && outcome.out.empty() && std::ranges::count(outcome.err, '\n') == 1));
  CHECK_THAT(outcome.err, Catch::Matchers::ContainsSubstring(cause));
}

}  // namespace kvpress::test
