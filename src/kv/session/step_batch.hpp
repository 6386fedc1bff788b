#pragma once

#include <kvpress/session/step.hpp>

#include "session/state.hpp"

namespace kvpress::detail {

/// One sequence in a step.
struct StepMember {
  std::shared_ptr<Session::State> state;
  Intake intake;
  int64_t first_row;
  Change change;
  std::exception_ptr failure;
  std::vector<TokenId> ids;  ///< Empty unless its session is to remember them
  /// Renumbered keys let positions grow until float32 angles would be noise.
  bool needs_precise_angles = false;

  SessionLayer& layer(int64_t index) const { return state->layers[index]; }
  int64_t first_position() const { return state->cursor.tokens_seen; }
  int64_t next_position() const { return state->cursor.after(intake); }
  bool records() const { return state->settings.options.record && first_position() == 0; }
  /// Whether anything reads more of its activations than the cache takes.
  bool reads_activations() const {
    return intake.phase != Phase::generated || records() || state->settings.traits.schedule.decoding;
  }
};

/// The sequences of a step, whose tokens are the rows of its activations. Their sessions are busy while it lives.
class StepBatch {
 public:
  using Sequence = std::pair<std::shared_ptr<Session::State>, Intake>;

  explicit StepBatch(std::span<const Sequence> sequences);

  std::span<StepMember> members() { return members_; }
  std::span<const StepMember> members() const { return members_; }
  const ModelInfo& model() const { return members_[0].state->model(); }
  int64_t layers() const { return std::ssize(model().layers); }
  int64_t rows() const { return positions_.size(0); }
  const at::Tensor& positions() const { return positions_; }
  void remember(std::span<const TokenId> ids);
  /// Adds rows that belong to no sequence.
  void pad_to(int64_t count);
  /// If given, `memory` has them at the same addresses in every step: one for each of the model's RoPEs, in the order
  /// in which they are first asked for.
  const Rope::Angles& angles(int64_t layer, std::vector<Rope::Angles>* memory = nullptr);

  /// Throws unless the layer can take `activations`.
  void check(int64_t layer, const Activations& activations) const;
  /// To all of its sessions.
  void warn(const std::string& message) const;
  /// Waits for the step's work, and brings the int64 `outcomes`, joined, and the float32 `result` to the CPU in one
  /// transfer.
  std::pair<at::Tensor, at::Tensor> read(std::vector<at::Tensor> outcomes, const at::Tensor& result) const;

 private:
  Rope::Angles host_angles(int64_t layer) const;

  std::vector<StepMember> members_;
  at::Tensor positions_;
  std::vector<std::pair<const LayerInfo*, Rope::Angles>> angles_;
};

/// The activations of a batch in one layer.
class BatchActivations {
 public:
  BatchActivations(const StepBatch& batch, const Activations& all) : members_(batch.members()), all_(all) {}

  const Activations& all() const { return all_; }
  /// Its rows of the keys and values, and of the rest if it reads_activations().
  const Activations& of(const StepMember& member);

 private:
  std::span<const StepMember> members_;
  const Activations& all_;
  c10::SmallVector<Activations, 8> by_member_;
};

}  // namespace kvpress::detail
