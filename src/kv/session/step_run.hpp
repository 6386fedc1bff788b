#pragma once

#include <kvpress/session/step.hpp>

#include "ops/decode_table.hpp"
#include "session/planned_step.hpp"
#include "session/state.hpp"

namespace kvpress {

/// A step from its start to its finish. step.cpp has its course, step_attention.cpp how a layer is cached and attended
/// to, and step_presses.cpp what the presses do after that.
class Step::Run {
 public:
  Run(std::span<const Sequence> sequences, const detail::ExtraPass* extra);

  int64_t tokens() const { return positions_.size(0); }
  const at::Tensor& positions() const { return positions_; }
  const Rope::Angles& angles(int64_t layer);
  /// `before_rope` is null for activations that are rotated already.
  at::Tensor run_layer(int64_t layer, const Activations& activations, const BeforeRope* before_rope, bool attends);
  void remember(std::span<const TokenId> ids);
  Outcome finish(const at::Tensor& result);

  // As in detail::PlannedStep.
  bool can_plan() const;
  bool plan(detail::StepBuffers& buffers, int64_t rows);
  detail::WantedActivations wanted_activations() const;
  void catch_up(const std::function<Activations(int64_t layer)>& activations_of);
  void warn(const std::string& message) const;

 private:
  struct Member {
    std::shared_ptr<Session::State> state;
    int64_t first_row;
    int64_t tokens;
    Phase phase;
    detail::Change change;
    std::exception_ptr failure;
    double press_seconds = 0;      ///< On the host's clock
    bool press_has_acted = false;  ///< In this layer, together with those of other members

    int64_t next_position() const { return state->cursor.tokens_seen + tokens; }
    detail::Intake intake() const { return {tokens, phase}; }
    detail::SessionLayer& layer(int64_t index) const { return state->layers[index]; }
    detail::LayerCache& cache(int64_t layer) const { return state->layers[layer].cache; }
    bool records() const { return state->settings.options.record && state->cursor.tokens_seen == 0; }
    /// Whether anything reads the activations of a token that it generates.
    bool is_watched() const { return records() || state->settings.traits.schedule.decoding; }
  };
  struct PressGroup;
  using ByMember = c10::SmallVector<Activations, 8>;

  const ModelInfo& model() const { return members_[0].state->model(); }
  void check(int64_t layer, const Activations& activations) const;
  Rope::Angles host_angles(int64_t layer) const;
  ByMember by_member(const Activations& all) const;
  void after_extra_pass(int64_t layer, const Activations& activations);
  at::Tensor settle_edits(const at::Tensor& result);
  void commit(Member& member);

  /// If `work` throws, the member fails. Its tokens then attend to each other alone, which keeps the batch's rows in
  /// place.
  void on_behalf_of(Member& member, const auto& work) {
    if (member.failure) return;
    try {
      work();
    } catch (...) {
      if (members_.size() == 1) throw;
      member.failure = std::current_exception();
    }
  }

  // step_attention.cpp
  /// Whether a GPU can cache and attend for all members at once.
  bool fits_table(int64_t layer) const;
  int64_t window_of(int64_t layer) const;
  ops::DecodeTable::Shape table_shape(int64_t first_layer, int64_t layers) const;
  void add_to_table(ops::DecodeTable& table, int64_t layer);
  at::Tensor attend_by_table(int64_t layer, const Activations& all, const ops::detail::HeadTransform& transform,
                             bool attends);
  at::Tensor attend_by_member(int64_t layer, const Activations& all, const ByMember& parts, bool attends);

  // step_presses.cpp
  void press_layer(int64_t layer, const ByMember& activations);
  std::vector<PressGroup> press_groups(int64_t layer, const ByMember& activations);
  void press_together(int64_t layer, PressGroup& group);
  void count_press_time();

  std::vector<Member> members_;
  std::optional<detail::ExtraPass> extra_;
  int64_t next_layer_ = 0;
  at::Tensor positions_;
  std::vector<TokenId> ids_;  ///< Empty unless they are to be remembered
  std::vector<std::pair<const LayerInfo*, Rope::Angles>> angles_;
  std::vector<ops::CachedHeads> sealed_rows_;      ///< All members', during one layer's attention
  std::unique_ptr<ops::DecodeTable> layer_table_;  ///< For one layer at a time
  detail::StepBuffers* planned_ = nullptr;         ///< From plan() to catch_up()
};

}  // namespace kvpress
