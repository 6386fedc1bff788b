#include "ops/cpu/kernels/kernels.hpp"

#include <hwy/targets.h>

namespace kvpress::ops::cpu {

const char* target_name() {
  const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(targets & -targets);  // the lowest bit is the best target
}

}  // namespace kvpress::ops::cpu
