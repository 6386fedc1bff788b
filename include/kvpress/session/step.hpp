#pragma once

#include <exception>
#include <kvpress/session/session.hpp>

namespace kvpress {

namespace detail {
struct StepAccess;
}

/// Says that a module's queries and keys come straight from their projection. The step then norms each head, if there
/// are weights for that, and applies RoPE, in place. On a GPU, one kernel does both and caches a batch's new tokens.
struct BeforeRope {
  at::Tensor query_norm;  ///< The weights of an RMSNorm: float32 [dim], or undefined
  at::Tensor key_norm;
  double epsilon = 1e-6;
};

/// One pass of some tokens through a model: the hook that its attention modules call.
///
/// Each layer calls attend() or observe() once, in order, and then the model calls finish(). A step that is destroyed
/// unfinished leaves its sessions unusable, as their layers no longer agree; their forks are not touched.
class Step {
 public:
  struct Sequence {
    Session* session;
    int64_t tokens;
    Phase phase;
  };

  struct Outcome {
    at::Tensor result;
    std::vector<std::exception_ptr> failures;  ///< For each sequence: null, or why its session is now unusable.
  };

  /// The rows of all activations are the sequences' tokens, one sequence after another. Their presses and cache types
  /// may differ. If this throws, every session is still usable.
  explicit Step(std::span<const Sequence> sequences);
  Step(Session& session, int64_t tokens, Phase phase);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  int64_t tokens() const;
  /// [tokens], int64, on the CPU.
  const at::Tensor& positions() const;
  /// [tokens, pairs], on the layer's device.
  const Rope::Angles& angles(int64_t layer);

  /// Optional: tells the sessions the id of each row's token. An engine needs them for its repetition penalty, and to
  /// feed a sequence again that outgrows LongRoPE's short range.
  void remember(std::span<const TokenId> ids);

  /// Caches the keys and values, attends over the cache, and then lets the press act. Returns [tokens, query heads,
  /// dim]. In a batch, a press that throws costs only its own sequence, and the step goes on. `before_rope` is for
  /// queries and keys that have yet to be rotated.
  at::Tensor attend(int64_t layer, const Activations& activations, const std::optional<BeforeRope>& before_rope = {});
  /// The same without the attention, for a module that does its own.
  void observe(int64_t layer, const Activations& activations, const std::optional<BeforeRope>& before_rope = {});

  /// Waits for the step's work, and returns `result` (float32, if given) on the CPU. This is the only wait for a device
  /// that a decoding step makes. If a sequence has failed, it completes the others and throws that one's error.
  at::Tensor finish(const at::Tensor& result = {});
  /// The same, but it returns the sequences' errors.
  Outcome finish_each(const at::Tensor& result = {});

 private:
  friend struct detail::StepAccess;
  struct Run;
  explicit Step(std::unique_ptr<Run> run);

  std::unique_ptr<Run> run_;
};

}  // namespace kvpress
