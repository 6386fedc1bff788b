#pragma once

#include <kvpress/session/step.hpp>

#include "ops/decode_table.hpp"

namespace kvpress::detail {

class DeferringStage;
class StepBatch;

/// Device memory that a model's planned steps of one size use in turn.
struct StepBuffers {
  /// What the layers of one shape have together.
  struct Alike {
    HeadShape shape;
    std::unique_ptr<ops::DecodeTable> table;
    std::vector<int64_t> layers;
    at::Tensor attended;  ///< [rows, query heads, dim]
  };

  std::vector<Alike> by_shape;
  std::vector<Rope::Angles> angles;  ///< [rows, pairs], for each RoPE that the model has
};

struct WantedActivations {
  bool heads = false;  ///< Queries, keys and values
  bool hidden_states = false;
};

/// Takes a decoding step's work on the host out of its pass through the model: the layout of all layers comes before
/// the pass, and the bookkeeping and the presses after it. In between, Step::attend() only launches kernels, so the
/// pass may be run twice, or be replaced by a graph.
class PlannedStep {
 public:
  /// True of one generated token for each sequence, on one GPU with our kernels.
  static bool is_possible(const Step& step);

  /// The step then has `rows` tokens, of which those beyond its sequences mean nothing.
  PlannedStep(Step& step, StepBuffers& buffers, int64_t rows);

  /// Whether some of the buffers are new, so that a graph of an earlier pass would miss them.
  bool has_new_buffers() const { return has_new_buffers_; }
  WantedActivations wanted_activations() const;
  /// Call it once, after the pass. What `activations_of` gives must never be overwritten, as a press may keep it.
  void catch_up(const std::function<Activations(int64_t layer)>& activations_of);
  /// To all of its sessions.
  void warn(const std::string& message) const;

 private:
  StepBatch& batch_;
  DeferringStage* stage_ = nullptr;
  bool has_new_buffers_ = false;
};

}  // namespace kvpress::detail
