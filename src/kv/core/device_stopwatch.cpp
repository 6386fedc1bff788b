#include "core/device_stopwatch.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace kvpress::detail {
namespace {

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

}  // namespace

void wait_for(c10::Device device) {
  if (device.is_cuda()) current_stream(device).synchronize();
}

void DeviceStopwatch::start() {
  host_ = {};
  if (!device_.is_cuda()) return;
  if (!marks_) {
    constexpr c10::EventFlag with_timing = c10::EventFlag::BACKEND_DEFAULT;
    marks_ = Marks{c10::Event(c10::kCUDA, with_timing), c10::Event(c10::kCUDA, with_timing)};
  }
  marks_->start.record(current_stream(device_));
}

void DeviceStopwatch::stop() {
  host_seconds_ = host_.seconds();
  if (marks_) marks_->stop.record(current_stream(device_));
  is_stopped_ = true;
}

double DeviceStopwatch::take_seconds() {
  if (!std::exchange(is_stopped_, false)) return 0;
  if (!marks_) return host_seconds_;
  if (!marks_->stop.query()) marks_->stop.synchronize();
  return marks_->start.elapsedTime(marks_->stop) / 1000;
}

}  // namespace kvpress::detail
