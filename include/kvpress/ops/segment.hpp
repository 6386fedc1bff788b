#pragma once

#include <cstdint>

namespace kvpress::ops {

/// The rows that one head occupies in a buffer that all heads of a layer share. Rows outside every segment hold
/// arbitrary bits, which never reach a result.
struct Segment {
  int64_t offset = 0;
  int64_t length = 0;

  int64_t end() const { return offset + length; }
  bool operator==(const Segment&) const = default;
};

}  // namespace kvpress::ops
