#include "cli/reply_stream.hpp"

#include <unistd.h>

#include <atomic>

#include "cli/terminal.hpp"

namespace kvpress::cli {
namespace {

std::atomic<int> caught_signal = 0;  // A handler has no other way to tell.

void note_signal(int number) {
  // A terminal that closes sends two hang-ups.
  if (caught_signal.exchange(number) != number || number == SIGHUP) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

CaughtSignals::CaughtSignals() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    sigaction(number, nullptr, &before_[number]);
    if (before_[number].sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // As under nohup
  }
}

CaughtSignals::~CaughtSignals() {
  for (const auto& [number, action] : before_) sigaction(number, &action, nullptr);
}

int CaughtSignals::peek() { return caught_signal; }
int CaughtSignals::take() { return caught_signal.exchange(0); }

AnswerOptions streamed(AnswerOptions options, bool show, std::stop_source source) {
  options.generate.cancel = source.get_token();
  options.on_text = [source = std::move(source), show,
                     to_terminal = isatty(STDOUT_FILENO) != 0](std::string_view text) mutable {
    if (show) print(to_terminal ? printable(text) : std::string(text));
    if (CaughtSignals::peek() != 0) source.request_stop();
  };
  return options;
}

}  // namespace kvpress::cli
