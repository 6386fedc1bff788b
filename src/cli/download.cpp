#include "cli/download.hpp"

#include <unistd.h>

#include "cli/terminal.hpp"

namespace kvpress::cli {

detail::Downloader downloader() {
  return {.preferred_client = KVPRESS_HF_PROGRAM,
          .terminal = isatty(STDERR_FILENO) != 0 ? std::optional(STDERR_FILENO) : std::nullopt,
          .note = note};
}

}  // namespace kvpress::cli
