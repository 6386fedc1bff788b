#include "cli/host/process.hpp"

#include <ATen/Parallel.h>
#include <hwy/targets.h>
#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace kvpress::detail {
namespace {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : at::get_num_threads();
}

}  // namespace

void tune_allocator() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
}

void share_one_heap() {
#ifdef __GLIBC__
  mallopt(M_ARENA_MAX, 1);
#endif
}

void return_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void limit_instruction_sets() {
  const char* const limit = std::getenv("ATEN_CPU_CAPABILITY");
  // Lower bits are better targets.
  if (limit != nullptr && std::string_view(limit) == "avx2") hwy::DisableTargets(HWY_AVX2 - 1);
}

void set_threads(int threads, int64_t processes) {
  const bool shares_cores = processes > 1 && std::getenv("OMP_NUM_THREADS") == nullptr;
  const int by_default =
      std::min(at::get_num_threads(), usable_cores()) / (shares_cores ? static_cast<int>(processes) : 1);
  at::set_num_threads(threads > 0 ? threads : std::max(by_default, 1));
}

}  // namespace kvpress::detail
