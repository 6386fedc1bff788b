#pragma once

#include <cstdint>
#include <kvpress/cache/shared_block.hpp>
#include <span>
#include <unordered_map>

namespace kvpress::detail {

/// Adds up blocks, each once however many hold it.
class ByteLedger {
 public:
  int64_t bytes() const { return bytes_; }

  /// Of the blocks that `other` does not have.
  int64_t bytes_beyond(const ByteLedger& other) const {
    int64_t total = bytes_;
    for (const auto& [identity, entry] : other.entries_) total -= entries_.contains(identity) ? entry.bytes : 0;
    return total;
  }

  /// What add() would add.
  int64_t cost(std::span<const SharedBlock> blocks) const {
    int64_t total = 0;
    for (const SharedBlock& block : blocks) total += entries_.contains(block.identity.get()) ? 0 : block.bytes;
    return total;
  }

  /// The caller keeps `blocks` until it removes them.
  void add(std::span<const SharedBlock> blocks) {
    for (const SharedBlock& block : blocks) {
      const auto [entry, is_new] = entries_.try_emplace(block.identity.get(), Entry{.bytes = block.bytes});
      ++entry->second.holders;
      if (is_new) bytes_ += block.bytes;
    }
  }

  void remove(std::span<const SharedBlock> blocks) {
    for (const SharedBlock& block : blocks) {
      const auto entry = entries_.find(block.identity.get());
      if (--entry->second.holders > 0) continue;
      bytes_ -= entry->second.bytes;
      entries_.erase(entry);
    }
  }

 private:
  struct Entry {
    int64_t bytes = 0;
    int64_t holders = 0;
  };

  std::unordered_map<const void*, Entry> entries_;
  int64_t bytes_ = 0;
};

}  // namespace kvpress::detail
