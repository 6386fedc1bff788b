#pragma once

#include <algorithm>
#include <functional>

#include "core/fail.hpp"

namespace kvpress::detail {

/// Hears of every allocation of a sequence's cache before it is made. So it knows the true peak, with both copies of
/// rows that move, and can refuse to pass a limit.
class ByteMeter {
 public:
  explicit ByteMeter(std::function<int64_t()> held) : held_(std::move(held)) {}
  ByteMeter(const ByteMeter&) = delete;
  ByteMeter& operator=(const ByteMeter&) = delete;

  int64_t held() const { return held_() + working_; }
  int64_t working() const { return working_; }
  int64_t peak() const { return peak_; }
  void set_peak(int64_t bytes) { peak_ = bytes; }
  /// 0 for none.
  void set_limit(int64_t bytes) { limit_ = bytes; }

  /// From now on `grant` must agree to each total, such as an engine that has other sequences to think of.
  void set_grant(std::function<bool(int64_t total)> grant) { grant_ = std::move(grant); }

  bool is_bounded() const { return limit_ > 0 || grant_; }

  bool affords(int64_t bytes) const {
    if (!is_bounded()) return true;
    const int64_t total = held() + bytes;
    return (limit_ == 0 || total <= limit_) && (!grant_ || grant_(total));
  }

  /// Throws unless it affords them.
  void require(int64_t bytes) const {
    if (affords(bytes)) return;
    const int64_t total = held() + bytes;
    if (limit_ == 0 || total <= limit_)
      fail<OverCacheLimit>("the cache would take {} bytes, which is more than the engine's limit leaves for it", total);
    fail<OverCacheLimit>(
        "the cache would take {} bytes, which is above its limit of {}; raise the limit, or evict more", total, limit_);
  }

  void admit(int64_t bytes) {
    require(bytes);
    peak_ = std::max(peak_, held() + bytes);
  }

  /// What a press holds beside the cache, from now on.
  void set_working(int64_t bytes) {
    if (bytes > working_) admit(bytes - working_);
    working_ = bytes;
  }

 private:
  std::function<int64_t()> held_;
  std::function<bool(int64_t)> grant_;
  int64_t working_ = 0;
  int64_t peak_ = 0;
  int64_t limit_ = 0;
};

}  // namespace kvpress::detail
