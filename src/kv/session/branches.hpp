#pragma once

#include "cache/replacement.hpp"
#include "session/state.hpp"

namespace kvpress::detail {

/// Sequences that go on from a session whose press is at work, each on its own, in one batch. They read its entries in
/// place, so it must not change while they live. Like activations, their own entries count against no limit.
class Branches {
 public:
  using Watch = std::function<void(int64_t layer, const Activations& all)>;

  struct Feed {
    int64_t branch = 0;
    std::span<const TokenId> tokens;
    int64_t logits = 0;  ///< Of this many of the last tokens
  };

  /// `replacements`, if any, stand in for the tails of the pressed layers.
  Branches(Session::State& source, int64_t count, const Session::Forward& forward,
           std::span<const Replacement> replacements = {});

  /// Returns the logits that were asked for, on the CPU. They are undefined if the model gives none.
  at::Tensor feed(std::span<const Feed> feeds);
  /// Shows `watch` the activations of all `feeds`, one after another, and frees each layer's new entries at once.
  void observe(std::span<const Feed> feeds, const Watch& watch);

 private:
  at::Tensor run(std::span<const Feed> feeds, const Watch& watch);

  const Session::Forward& forward_;
  std::vector<std::shared_ptr<Session::State>> states_;
};

}  // namespace kvpress::detail
