#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace kvpress::test {

using Words = std::vector<std::string>;

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

/// A test program that links the commands puts cli::run here. Loading LibTorch takes longer than most commands of the
/// tests, so those without a prelude then run in a fork of that program, where that is safe.
inline int (*linked_commands)(int argc, char** argv) = nullptr;

/// Runs build/bin/kvpress, offline, in `working_folder`. `prelude` is shell code to run first, such as "export RANK=1".
Outcome run_program(const Words& arguments, const std::string& input = "", const std::string& prelude = "",
                    const std::filesystem::path& working_folder = ".");

/// Requires success.
std::string output_of(const Words& arguments, const std::string& input = "", const std::string& prelude = "");

/// Checks for status 2, no output, and one line of error that contains `cause`.
void check_refused(const Words& arguments, const std::string& cause, const std::string& input = "");

Words operator+(Words arguments, const Words& more);

}  // namespace kvpress::test
