#pragma once

#include <kvpress/cache/replacement.hpp>

#include "session/state.hpp"

namespace kvpress::detail {

/// How a press tries tokens and takes them back: on sequences that go on from its session, and are then dropped. They
/// read the session's entries in place, so it must not change while they live.
class Branches {
 public:
  using Watch = std::function<void(int64_t layer, const Activations& all)>;

  struct Feed {
    int64_t branch = 0;
    std::span<const TokenId> tokens;
    int64_t logits = 0;  ///< Of this many of the last tokens
  };

  /// All that is seen of the pressed layers, beside their exact sealed parts.
  struct Shown {
    std::vector<TokenRange> of_tail;  ///< Empty for all of it
    TokenRange of_rounded;
  };

  /// Each has a tail of its own, which like activations counts against no limit. `replacements`, if any, stand in for
  /// the tails of the pressed layers.
  Branches(Session::State& source, const Session::Forward& forward, int64_t count,
           std::span<const Replacement> replacements = {}, const std::optional<Shown>& shown = std::nullopt);

  /// As Runner::probe(). A press sees only a tail, so this one branch goes on in the session's: in its slack, or else
  /// in a copy of one layer at a time, which the session's meter counts.
  static void probe(Session::State& source, const Session::Forward& forward, std::span<const TokenId> tokens,
                    const std::function<void(const Layer&)>& visit);

  /// Returns the logits that were asked for, on the CPU. They are undefined if the model gives none.
  at::Tensor feed(std::span<const Feed> feeds);
  /// Shows `watch` the activations of all `feeds`, one after another. Their branches end, layer by layer.
  void observe(std::span<const Feed> feeds, const Watch& watch);

 private:
  Branches(Session::State& source, const Session::Forward& forward);
  at::Tensor run(std::span<const Feed> feeds, const Watch& watch);

  Session::State& source_;
  const Session::Forward& forward_;
  std::vector<std::shared_ptr<Session::State>> states_;
};

}  // namespace kvpress::detail
