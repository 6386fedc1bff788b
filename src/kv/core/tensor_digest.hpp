#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <map>

#include "core/hash.hpp"

namespace kvpress::detail {

/// Continues a digest with the names, types, shapes and bytes of `tensors`.
inline uint64_t digest(uint64_t state, const std::map<std::string, at::Tensor>& tensors) {
  const std::vector<std::pair<std::string, at::Tensor>> list(tensors.begin(), tensors.end());
  std::vector<uint64_t> parts(list.size());
  at::parallel_for(0, std::ssize(list), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const at::Tensor dense = list[i].second.cpu().contiguous();
      uint64_t part = digest(digest(0, list[i].first), c10::toString(dense.scalar_type()));
      for (const int64_t size : dense.sizes()) part = mix(part, size);
      parts[i] = digest(part, {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
    }
  });
  for (const uint64_t part : parts) state = mix(state, part);
  return state;
}

}  // namespace kvpress::detail
