#pragma once

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "ops/backend.hpp"

namespace kvpress::ops {

inline std::string describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return "no tensor";
  return fmt::format("{}{} [{}] on {}", tensor.is_contiguous() ? "" : "strided ", c10::toString(tensor.scalar_type()),
                     fmt::join(tensor.sizes(), ", "), tensor.device().str());
}

inline void expect(bool holds, std::string_view op, std::string_view expectation, const at::Tensor& got) {
  if (!holds) kvpress::detail::fail("{}: expected {}, but got {}", op, expectation, describe(got));
}

inline bool is_dense(const at::Tensor& tensor, at::ScalarType type, int64_t dimensions) {
  return tensor.defined() && tensor.scalar_type() == type && tensor.dim() == dimensions && tensor.is_contiguous();
}

/// [tokens, heads, dim] of a floating type, with the last dimension contiguous.
inline bool is_heads(const at::Tensor& tensor) {
  return tensor.defined() && tensor.dim() == 3 && tensor.is_floating_point() &&
         (tensor.stride(2) == 1 || tensor.size(2) == 1);
}

inline bool is_cpu_float(const at::Tensor& tensor) { return tensor.is_cpu() && tensor.scalar_type() == at::kFloat; }

inline void check_output(std::string_view op, const at::Tensor& output, const at::Tensor& input, int64_t width) {
  expect(is_dense(output, input.scalar_type(), 2) && output.size(0) == input.size(0) && output.size(1) == width &&
             output.device() == input.device(),
         op, "a contiguous result of [tokens, out] with the input's type and device", output);
}

/// Segments must lie in order within `rows`, each followed by `room` free rows.
inline void check_heads(std::string_view op, Heads heads, int64_t rows, int64_t room = 0) {
  if (heads.empty()) kvpress::detail::fail("{}: there must be at least one head", op);
  int64_t free_from = 0;
  for (const Segment& head : heads) {
    if (head.offset < free_from || head.length < 0 || head.length > rows - room - head.offset) {
      kvpress::detail::fail("{}: a head of {} rows at row {} overlaps another or does not fit in {} rows", op,
                            head.length + room, head.offset, rows);
    }
    free_from = head.end() + room;
  }
}

inline void check_planes(std::string_view op, Planes planes, Heads heads, at::Device device) {
  for (const at::Tensor& plane : planes) {
    expect(plane.defined() && plane.dim() >= 1 && plane.is_contiguous() && plane.device() == device, op,
           "contiguous planes on one device", plane);
    check_heads(op, heads, plane.size(0));
  }
}

/// For a part that may have a calibration, and values in a format of their own.
void check_sealed(std::string_view op, const CachedHeads& part, at::Device device);
/// For a part that may have neither.
void check_cache(std::string_view op, const CachedHeads& cache, at::Device device, int64_t room = 0);

}  // namespace kvpress::ops
