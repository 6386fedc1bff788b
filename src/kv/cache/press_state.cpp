#include <ATen/ATen.h>

#include <kvpress/cache/press_state.hpp>

namespace kvpress {

at::Tensor PressState::tensor(const std::string& name) const {
  const auto found = pieces_.find(name);
  if (found == pieces_.end()) return {};
  return found->second.size() == 1 ? found->second[0] : at::cat(found->second);
}

void PressState::push(const std::string& name, const at::Tensor& rows, int64_t limit) {
  if (limit <= 0) return erase(name);
  push_own(name, rows.slice(0, -limit).clone(at::MemoryFormat::Contiguous), limit);
}

void PressState::push_own(const std::string& name, at::Tensor rows, int64_t limit) {
  std::vector<at::Tensor>& pieces = pieces_[name];
  pieces.push_back(std::move(rows));
  int64_t excess = -limit;
  for (const at::Tensor& piece : pieces) excess += piece.size(0);
  auto first = pieces.begin();
  for (; excess >= first->size(0) && first + 1 != pieces.end(); ++first) excess -= first->size(0);
  if (excess > 0) *first = first->slice(0, excess);
  pieces.erase(pieces.begin(), first);
}

std::map<std::string, at::Tensor> PressState::tensors() const {
  std::map<std::string, at::Tensor> all;
  for (const auto& entry : pieces_) all[entry.first] = tensor(entry.first);
  return all;
}

int64_t PressState::bytes() const {
  size_t total = 0;
  for (const auto& entry : pieces_) {
    for (const at::Tensor& piece : entry.second) total += piece.storage().nbytes();
  }
  return static_cast<int64_t>(total);
}

}  // namespace kvpress
