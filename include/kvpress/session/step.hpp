#pragma once

#include <kvpress/session/session.hpp>

namespace kvpress {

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

  /// The rows of all activations are the sequences' tokens, one sequence after another.
  explicit Step(std::span<const Sequence> sequences);
  Step(Session& session, int64_t tokens, Phase phase);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step() = default;

  int64_t tokens() const { return tokens_; }
  /// [tokens], int64, on the CPU.
  const at::Tensor& positions() const { return positions_; }
  /// [tokens, pairs], on the layer's device.
  const Rope::Angles& angles(int64_t layer);

  /// Caches the keys and values, attends over the cache, and then lets the press act. Returns [tokens, query heads,
  /// dim].
  at::Tensor attend(int64_t layer, const Activations& activations);
  /// The same without the attention, for a module that does its own.
  void observe(int64_t layer, const Activations& activations);

  /// Waits for the step's work, and returns `result` (float32, if given) on the CPU. This is the only wait for a device
  /// that a decoding step makes.
  at::Tensor finish(const at::Tensor& result = {});

 private:
  struct Member {
    Session::State* state;
    int64_t first_row;
    int64_t tokens;
    Phase phase;
    double press_seconds = 0;  ///< On the host's clock
  };

  void begin(std::span<const Sequence> sequences);
  void check(int64_t layer, const Activations& activations) const;
  at::Tensor run_layer(int64_t layer, const Activations& activations, bool with_attention);
  void press_layer(int64_t layer, std::span<const Activations> by_member);
  void count_press_time();

  std::vector<Member> members_;
  int64_t tokens_ = 0;
  int64_t next_layer_ = 0;
  at::Tensor positions_;
  std::vector<std::pair<const LayerInfo*, Rope::Angles>> angles_;
};

}  // namespace kvpress
