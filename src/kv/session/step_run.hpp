#pragma once

#include "session/step_attention.hpp"
#include "session/step_stages.hpp"

namespace kvpress {

/// A step is a batch, a way to attend, and a stage that does the rest.
struct Step::Run {
  explicit Run(std::span<const detail::StepBatch::Sequence> sequences) : batch(sequences) {}

  at::Tensor run_layer(int64_t layer, const Activations& all, const std::optional<BeforeRope>& before_rope,
                       bool attends);

  detail::StepBatch batch;
  std::unique_ptr<detail::StepAttention> attention;
  std::unique_ptr<detail::StepStage> stage;
  bool is_finished = false;
};

namespace detail {

struct StepAccess {
  static Step::Run& run(const Step& step) { return *step.run_; }
  /// For a press's own pass, over sessions that may be busy. It checks no length and takes no room ahead.
  static Step watched(std::span<const StepBatch::Sequence> sequences, WatchingStage::Watch watch);
};

}  // namespace detail
}  // namespace kvpress
