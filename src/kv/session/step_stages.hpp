#pragma once

#include "session/step_batch.hpp"

namespace kvpress::detail {

/// What a step does with each layer besides attending: it presses, watches or defers.
class StepStage {
 public:
  explicit StepStage(StepBatch& batch) : batch_(batch) {}
  virtual ~StepStage() = default;

  /// Throws unless `layer` may come now.
  virtual void check_turn(int64_t layer) const;
  virtual void before_attention(int64_t layer) = 0;
  virtual void after_attention(int64_t layer, BatchActivations& activations) = 0;
  /// Once it is done with all layers: moves the sessions' cursors, and returns `result` on the CPU.
  virtual at::Tensor commit(const at::Tensor& result) = 0;

  int64_t layers_done() const { return layers_done_; }

 protected:
  StepBatch& batch_;
  int64_t layers_done_ = 0;
};

/// Feeds the tokens for good: runs each sequence's press, trims sliding windows, and rounds what is due. In a batch, a
/// sequence that throws fails alone. Its tokens then attend only to each other, which keeps the rows in place.
class PressingStage : public StepStage {
 public:
  explicit PressingStage(StepBatch& batch);

  void before_attention(int64_t layer) override;
  void after_attention(int64_t layer, BatchActivations& activations) override;
  at::Tensor commit(const at::Tensor& result) override;

 private:
  struct PressGroup;
  struct PressWork {
    double seconds = 0;             ///< On the host's clock
    bool is_done_together = false;  ///< In this layer, with those of other members
  };

  void on_behalf_of(StepMember& member, c10::function_ref<void()> work);
  PressWork& work_of(const StepMember& member) { return work_[&member - batch_.members().data()]; }
  std::vector<PressGroup> press_groups(int64_t layer, BatchActivations& activations);
  void press_together(int64_t layer, PressGroup& group);
  at::Tensor settle_edits(const at::Tensor& result);
  void count_press_time();

  std::vector<PressWork> work_;
};

/// Leaves the presses until the pass is over. That changes no result, as a press touches only its own layer. The pass
/// may then be run any number of times. It takes no room, so it is for tokens that Session::State::prepare() has made
/// room for.
class DeferringStage final : public PressingStage {
 public:
  using PressingStage::PressingStage;

  void check_turn(int64_t layer) const override;
  void before_attention(int64_t /*layer*/) override {}
  void after_attention(int64_t /*layer*/, BatchActivations& /*activations*/) override {}
  /// Does what it left undone in the next layer, whose tails must end with each member's intake.
  void catch_up(const Activations& all);
};

/// Shows a press its own pass through the model. Nothing acts on the new entries.
class WatchingStage final : public StepStage {
 public:
  using Watch = std::function<void(int64_t layer, const Activations& all)>;

  WatchingStage(StepBatch& batch, Watch watch) : StepStage(batch), watch_(std::move(watch)) {}

  void before_attention(int64_t layer) override;
  void after_attention(int64_t layer, BatchActivations& activations) override;
  at::Tensor commit(const at::Tensor& result) override;

 private:
  Watch watch_;
};

}  // namespace kvpress::detail
