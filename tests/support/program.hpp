#pragma once

#include <string>
#include <vector>

namespace kvpress::test {

using Words = std::vector<std::string>;

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

/// Runs build/bin/kvpress, offline. `prelude` is shell code to run first, such as "export RANK=1".
Outcome run_program(const Words& arguments, const std::string& input = "", const std::string& prelude = "");

/// Requires success.
std::string output_of(const Words& arguments, const std::string& input = "", const std::string& prelude = "");

/// Checks for status 2, no output, and one line of error that contains `cause`.
void check_refused(const Words& arguments, const std::string& cause, const std::string& input = "");

Words operator+(Words arguments, const Words& more);

}  // namespace kvpress::test
