// What LibTorch asks of the CUDA runtime: devices, streams and events. And what the emulator asks of a device.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "cuda_on_host/emulator.hpp"
#include "pretend_gpu/device/graphs.hpp"
#include "pretend_gpu/device/memory.hpp"
#include "pretend_gpu/device/state.hpp"

namespace kvpress::pretend_gpu {
namespace {

/// An event is the Moment at which it was recorded.
Moment& moment_of(void* event) { return *static_cast<Moment*>(event); }

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device()}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device() = device.index(); }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "pretend GPU: there is no ", device);
    if (device.has_index()) uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream& /*stream*/) const override { return is_idle(); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { note_sync("stream"); }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { note_sync("device"); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "pretend GPU: an event cannot change its device");
    refuse_in_capture("an event");
    if (*event == nullptr) *event = new Moment;
    moment_of(*event) = end_of_queue();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override { delete &moment_of(event); }
  bool queryEvent(void* event) const override { return has_passed(moment_of(event)); }
  void synchronizeEvent(void* event) const override { note_sync("event", moment_of(event)); }

  /// In milliseconds.
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return 1000 * (moment_of(end).seconds - moment_of(start).seconds);
  }
};

const char* loading_fault() {
  return has_fault("too_old") ? "no kernel image is available for execution on the device" : nullptr;
}

void run_kernel(const char* name, const std::function<void()>& blocks) {
  TORCH_CHECK(loading_fault() == nullptr, "pretend GPU: ", loading_fault());
  if (is_capturing()) return add_to_graph([name, blocks] { run_kernel(name, blocks); });
  const auto lock = exclusive();
  note_launch(name);
  const KernelAccess access;
  blocks();
}

[[maybe_unused]] const bool installed = [] {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Runtime);
  c10::SetAllocator(c10::kCUDA, &allocator());
  emulator::device() = {run_kernel, free_bytes, loading_fault, note_scalar_pairs};
  return true;
}();

}  // namespace
}  // namespace kvpress::pretend_gpu

namespace at {

/// LibTorch looks for hooks of this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*arguments*/) {}

  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*device*/) const override { return true; }
  DeviceIndex deviceCount() const override { return kvpress::pretend_gpu::device_count(); }
  DeviceIndex getCurrentDevice() const override { return kvpress::pretend_gpu::current_device(); }
  Allocator* getPinnedMemoryAllocator() const override { return &kvpress::pretend_gpu::pinned_allocator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
