#pragma once

#include <kvpress/session/session.hpp>

#include "core/json.hpp"
#include "core/stopwatch.hpp"
#include "report/table.hpp"
#include "text/display.hpp"
#include "text/unicode.hpp"

namespace kvpress::cli {

using detail::format_bytes;
using detail::printable;
using detail::ResultTable;

/// To standard output, at once. Throws if it cannot be written.
void print(std::string_view text);
void print_json(const detail::OrderedJson& value);

/// One line to standard error.
void note(std::string_view message);
/// Likewise, once for each message.
void warn(const std::string& message);
void warn_all(const Session& session);

void show(const ResultTable& table);

/// Appears on standard error once the work has taken a while: as a bar on a terminal, else as a line now and then.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label) : label_(std::move(label)) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(double fraction);
  /// For counted work, which is also reported when it ends.
  void update(int64_t done, int64_t total);
  std::function<void(double)> callback() {
    return [this](double fraction) { update(fraction); };
  }

 private:
  void draw(double fraction, const std::string& amount, bool forced);

  std::string label_;
  detail::Stopwatch watch_;
  double drawn_at_ = 0;
};

}  // namespace kvpress::cli
