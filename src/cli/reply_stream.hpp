#pragma once

#include <csignal>
#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress::cli {

/// While it lives, Ctrl-C, SIGTERM and SIGHUP are noted and break off a read, in place of ending the program. Either
/// of the first two again before it is taken does end it.
class CaughtSignals {
 public:
  CaughtSignals();
  CaughtSignals(const CaughtSignals&) = delete;
  CaughtSignals& operator=(const CaughtSignals&) = delete;
  ~CaughtSignals();

  /// The latest signal, or 0.
  static int peek();
  static int take();

 private:
  std::map<int, struct sigaction> before_;
};

/// Options under which an answer is cancelled by a caught signal, and with `show` printed as it comes.
AnswerOptions streamed(AnswerOptions options, bool show, std::stop_source source = {});

}  // namespace kvpress::cli
