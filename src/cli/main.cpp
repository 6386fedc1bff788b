#include <csignal>

#include "cli/host/process.hpp"
#include "cli/program.hpp"

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like a full disk.
  kvpress::detail::tune_allocator();
  kvpress::detail::limit_instruction_sets();
  return kvpress::cli::run(argc, argv);
}
