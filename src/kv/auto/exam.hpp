#pragma once

#include <kvpress/presses/detail/rereading.hpp>

#include "press/trials.hpp"

namespace kvpress::detail {

/// Questions that reach back into a context, with the answers that the uncompressed cache gives. The fit never sees
/// them, so they measure its loss.
class Exam {
 public:
  Exam(Trials& trials, EntryRange entries);

  /// False if the model gives no logits.
  bool can_measure() const { return !held_out_.empty(); }
  /// The mean over the questions of the KL divergence for each token of the answer.
  double loss_with(std::span<const Replacement> replacements) const;

 private:
  Trials* trials_;
  std::vector<Trials::Continuation> held_out_;
};

}  // namespace kvpress::detail
