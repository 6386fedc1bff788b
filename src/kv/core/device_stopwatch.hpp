#pragma once

#include <c10/core/Event.h>

#include <optional>

#include "core/stopwatch.hpp"

namespace kvpress::detail {

/// Returns when `device` has done all the work that is queued on this thread's stream.
void wait_for(c10::Device device);

/// Times the work that is queued between start() and stop(), without waiting for it. A GPU runs behind the host, so the
/// host's clock would miss that work, and charge what was queued earlier to whoever waits next.
class DeviceStopwatch {
 public:
  explicit DeviceStopwatch(c10::Device device) : device_(device) {}

  void start();
  void stop();
  /// The time from start() to stop(), once, and then 0. Waits if the device has not come that far.
  double take_seconds();

 private:
  /// Marks in a GPU's queue, which note its own time as it passes them.
  struct Marks {
    c10::Event start;
    c10::Event stop;
  };

  c10::Device device_;
  std::optional<Marks> marks_;
  Stopwatch host_;
  double host_seconds_ = 0;
  bool is_stopped_ = false;
};

}  // namespace kvpress::detail
