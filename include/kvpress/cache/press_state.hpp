#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

namespace kvpress {

namespace detail {
struct LayerAccess;
}

/// What a press remembers about one sequence in one layer. It is forked and saved with the cache. Forks share the
/// tensors, so replace them and never write into them.
class PressState {
 public:
  /// Starts at 0.
  int64_t& counter(const std::string& name) { return counters_[name]; }

  /// Undefined if there is none.
  at::Tensor tensor(const std::string& name) const;
  void set(const std::string& name, at::Tensor tensor) { pieces_[name] = {std::move(tensor)}; }
  /// Adds a copy of `rows` to the end of a tensor, and keeps only its last `limit` rows, without copying the others.
  void push(const std::string& name, const at::Tensor& rows, int64_t limit);
  void erase(const std::string& name) { pieces_.erase(name); }

  const std::map<std::string, int64_t>& counters() const { return counters_; }
  std::map<std::string, at::Tensor> tensors() const;
  int64_t bytes() const;

 private:
  friend struct detail::LayerAccess;
  void push_own(const std::string& name, at::Tensor rows, int64_t limit);

  std::map<std::string, int64_t> counters_;
  std::map<std::string, std::vector<at::Tensor>> pieces_;
};

}  // namespace kvpress
