#pragma once

#include <c10/core/Device.h>

#include <mutex>

#include "pretend_gpu/pretend_gpu.hpp"

namespace kvpress::pretend_gpu {

/// The devices do one thing at a time. Whoever touches their state holds this.
std::unique_lock<std::recursive_mutex> exclusive();

c10::DeviceIndex device_count();
/// Whether PRETEND_GPU_FAULT names it.
bool has_fault(std::string_view name);
/// This thread's, as with cudaSetDevice.
c10::DeviceIndex& current_device();

/// A place in the queue. Work really runs at once, but counts as unfinished until the host has waited for it. All
/// devices share one queue.
struct Moment {
  int64_t work_before = 0;
  double seconds = 0;  ///< On the device's clock
};

Moment end_of_queue();
bool has_passed(const Moment& moment);

/// `name` must live for good.
void note_launch(const char* name);
void note_sync(const char* cause, const Moment& until = end_of_queue());
void note_replay();
void note_allocation(int64_t bytes);
void note_float32_tensor(int64_t bytes);
void note_download(int64_t bytes);
void note_upload(int64_t bytes);
void note_flash_call();
void note_scalar_pairs(int64_t pairs);
void note_attention_shape(const std::string& shape);

}  // namespace kvpress::pretend_gpu
