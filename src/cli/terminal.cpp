#include "cli/terminal.hpp"

#include <unistd.h>

#include <set>

#include "core/fail.hpp"

namespace kvpress::cli {
namespace {

bool shows_bars() { return isatty(STDERR_FILENO) != 0; }
std::string_view erase_bar() { return shows_bars() ? "\r\x1b[K" : ""; }

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole >= 3600 ? fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60)
                       : fmt::format("{}:{:02}", whole / 60, whole % 60);
}

}  // namespace

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    detail::fail<Error>("cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

void print_json(const detail::OrderedJson& value) { print(detail::dump(value) + "\n"); }

void note(std::string_view message) {
  std::fputs(fmt::format("{}kvpress: {}\n", erase_bar(), printable(message, true)).c_str(), stderr);
}

void warn(const std::string& message) {
  static std::set<std::string> given;
  if (given.insert(message).second) note("warning: " + message);
}

void warn_all(const Session& session) { std::ranges::for_each(session.warnings(), warn); }

void show(const ResultTable& table) {
  std::vector<std::vector<std::string>> lines = table.rows;
  if (!table.header.empty()) lines.insert(lines.begin(), table.header);
  std::vector<int64_t> widths(table.alignments.size());
  for (const auto& cells : lines) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], detail::count_characters(cells[i]));
  }
  for (const auto& cells : lines) {
    std::string line;
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::string padding(widths[i] - detail::count_characters(cells[i]), ' ');
      const std::string cell = printable(cells[i], true);
      line += (table.alignments[i] == 'r' ? padding + cell : cell + padding) + "  ";
    }
    print(fmt::format("{}\n", detail::trim_right(line)));
  }
}

ProgressBar::~ProgressBar() {
  if (drawn_at_ > 0) std::fputs(std::string(erase_bar()).c_str(), stderr);
}

void ProgressBar::update(double fraction) { draw(fraction, fmt::format("{:.0f}%", 100 * fraction), false); }

void ProgressBar::update(int64_t done, int64_t total) {
  draw(static_cast<double>(done) / static_cast<double>(std::max<int64_t>(total, 1)), fmt::format("{}/{}", done, total),
       done == total);
}

void ProgressBar::draw(double fraction, const std::string& amount, bool forced) {
  const double now = watch_.seconds();
  if (!forced && (now < 0.5 || now - drawn_at_ < (shows_bars() ? 0.1 : 10) || fraction <= 0)) return;
  drawn_at_ = now;
  const std::string status =
      fmt::format("{}, {} left", amount, format_duration(fraction > 0 ? now / fraction - now : 0));
  if (!shows_bars()) return note(fmt::format("{} {}", label_, status));
  const std::string filled(static_cast<size_t>(30 * std::min(fraction, 1.0)), '#');
  std::fputs(fmt::format("{}{} [{:.<30}] {}", erase_bar(), label_, filled, status).c_str(), stderr);
}

}  // namespace kvpress::cli
