#pragma once

#include "ops/decode_table.hpp"
#include "session/step_batch.hpp"

namespace kvpress::detail {

/// How a step caches a layer's keys and values, and attends. This way serves any tokens on any device.
class StepAttention {
 public:
  explicit StepAttention(StepBatch& batch) : batch_(batch) {}
  virtual ~StepAttention() = default;

  /// `transform` is for queries and keys that have yet to be rotated. The result is undefined unless it `attends`.
  virtual at::Tensor run(int64_t layer, BatchActivations& activations, const ops::detail::HeadTransform& transform,
                         bool attends);

 protected:
  int64_t window_of(int64_t layer) const;

  StepBatch& batch_;

 private:
  std::vector<ops::CachedHeads> sealed_rows_;  ///< All members', during one layer's attention
};

/// Where a GPU takes one token of each sequence, it follows a table of where their heads lie, in two launches.
class TableAttention : public StepAttention {
 public:
  using StepAttention::StepAttention;

  static bool serves(const StepBatch& batch, int64_t layer);

  at::Tensor run(int64_t layer, BatchActivations& activations, const ops::detail::HeadTransform& transform,
                 bool attends) override;

 protected:
  /// For `layers` of one shape and device. Returns whether the table has moved to new memory.
  bool fill(ops::DecodeTable& table, std::span<const int64_t> layers);
  void check(int64_t layer, const Activations& all, const ops::detail::HeadTransform& transform) const;

 private:
  std::unique_ptr<ops::DecodeTable> table_;  ///< For one layer at a time
};

/// Tells the tails that a table has given each one more row.
void note_table_appended(StepBatch& batch, int64_t layer);

}  // namespace kvpress::detail
