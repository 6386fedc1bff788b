#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

namespace kvpress::ops::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/// Uninitialised floats on a cache line's boundary. Allocate them outside parallel regions, which cannot throw.
class Floats {
 public:
  Floats() = default;
  explicit Floats(int64_t count) : storage_(std::make_unique_for_overwrite<float[]>(count + 16)) {}
  float* data() const { return storage_.get() + (-reinterpret_cast<uintptr_t>(storage_.get()) % 64) / sizeof(float); }

 private:
  std::unique_ptr<float[]> storage_;
};

/// Calls work(begin, end, thread) for equal, contiguous shares of [0, count).
void in_shares(int64_t count, int threads, const auto& work) {
  threads = static_cast<int>(std::min<int64_t>(threads, count));
  if (threads <= 1) return work(int64_t{0}, count, 0);
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    const int team = omp_get_num_threads();
    work(count * thread / team, count * (thread + 1) / team, thread);
  }
}

/// Calls work(task, thread) for each task. A thread goes through its own contiguous share, which keeps its reads in
/// order, and then helps with the next two, which evens out unequal tasks and unequal cores.
void in_turns(int64_t count, int threads, const auto& work) {
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken = 0;
  };
  const int64_t shares = std::min<int64_t>(threads, count);
  std::vector<Cursor> cursors(shares);
  in_shares(shares, threads, [&](int64_t first, int64_t end, int thread) {
    for (int64_t turn = first; turn < std::min(end + 2, first + shares); ++turn) {
      const int64_t share = turn % shares;
      const auto take = [&] {
        return count * share / shares + cursors[share].taken.fetch_add(1, std::memory_order_relaxed);
      };
      for (int64_t task = take(); task < count * (share + 1) / shares; task = take()) work(task, thread);
    }
  });
}

}  // namespace kvpress::ops::cpu
