#pragma once

#include <cstdint>
#include <memory>

namespace kvpress {

/// Memory that several sessions may have in common. Those that do have the same `identity` for it.
struct SharedBlock {
  std::shared_ptr<const void> identity;
  int64_t bytes = 0;
};

}  // namespace kvpress
