#include "cache/coverage.hpp"

namespace kvpress::detail {

Coverage followed_by(const Coverage& earlier, const Coverage& later) {
  if (earlier.tokens == 0) return later;
  if (later.tokens == 0) return earlier;
  const bool runs_on = earlier.end == later.first && later.unbroken_tail == later.end - later.first;
  return {.first = earlier.first,
          .end = later.end,
          .tokens = earlier.tokens + later.tokens,
          .unbroken_tail = later.unbroken_tail + (runs_on ? earlier.unbroken_tail : 0),
          .consecutive = runs_on && earlier.consecutive};
}

Coverage with_gaps(Coverage coverage, const at::Tensor& positions, std::span<const int64_t> lengths) {
  const auto* end = positions.const_data_ptr<int32_t>();
  coverage.unbroken_tail = coverage.end - coverage.first;
  coverage.consecutive = true;
  for (const int64_t length : lengths) {
    end += length;
    int64_t run = 0;
    while (run < length && end[-1 - run] == coverage.end - 1 - run) ++run;
    coverage.unbroken_tail = std::min(coverage.unbroken_tail, run);
    coverage.consecutive = coverage.consecutive && run == length;
  }
  return coverage;
}

}  // namespace kvpress::detail
