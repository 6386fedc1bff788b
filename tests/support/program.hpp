#pragma once

#include <string>
#include <vector>

namespace kvpress::test {

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

/// Runs build/bin/kvpress, offline. `prelude` is shell code to run first, such as "export RANK=1".
Outcome run_program(const std::vector<std::string>& arguments, const std::string& input = "",
                    const std::string& prelude = "");

/// Requires success.
std::string output_of(const std::vector<std::string>& arguments, const std::string& input = "",
                      const std::string& prelude = "");

/// Checks for status 2, no output, and one line of error that contains `cause`.
void check_refused(const std::vector<std::string>& arguments, const std::string& cause, const std::string& input = "");

std::vector<std::string> operator+(std::vector<std::string> arguments, const std::vector<std::string>& more);

}  // namespace kvpress::test
