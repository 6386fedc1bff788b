#pragma once

#include <functional>
#include <string>

// CUDA graphs. As on a real device, a capture runs nothing, and a replay uses the addresses of the capture.
namespace kvpress::pretend_gpu {

/// Whether this thread's launches go into a graph.
bool is_capturing();
/// Throws if so.
void refuse_in_capture(std::string_view what);
/// `launch` must hold its arguments by value, and no device memory alive.
void add_to_graph(std::function<void()> launch);

}  // namespace kvpress::pretend_gpu
