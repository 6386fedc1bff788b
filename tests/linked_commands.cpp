#include "cli/program.hpp"
#include "support/program.hpp"

namespace {

[[maybe_unused]] const bool has_linked_commands = [] {
  kvpress::test::linked_commands = kvpress::cli::run;
  return true;
}();

}  // namespace
