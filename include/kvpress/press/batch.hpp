#pragma once

#include <kvpress/press/layer.hpp>
#include <span>

// How a decoding press acts on one layer of many sequences with the launches that one would take. Each sequence has
// just taken one generated token.
namespace kvpress {

/// A press that can act for all sequences whose presses have its spec. It must do just what its observe() and
/// after_attention() would, which still serve each layer that does not join.
class BatchedPress {
 public:
  /// What takes the place of observe(). Without a scorer, that is called for each layer.
  struct Scoring {
    const Scorer* scorer = nullptr;  ///< One that scores_any_sequence(), for the newest tokens
    bool is_stored = false;          ///< As by scoring::store_scores()
  };

  virtual Scoring batch_scoring() const = 0;
  /// Whether this step is a plain one for the layer. It changes nothing that a press can tell.
  virtual bool joins_batch(Layer& layer) const = 0;
  /// In place of after_attention(). `entering` has the scorer's scores, if there is one: [layers, heads].
  virtual void act_on_batch(std::span<Layer> layers, const at::Tensor& entering) const = 0;

 protected:
  ~BatchedPress() = default;
};

/// What a BatchedPress acts with. Each function takes the same layer of many sequences.
namespace batching {

/// Float32 [layers, heads]: how many entries have a higher stored score than the newest.
at::Tensor rank_newest_together(std::span<const Layer> layers, const Scorer& scorer);

/// Whether every head ends with the last `tail` tokens, unrounded.
bool can_evict_together(const Layer& layer, int64_t tail);

/// One entry in each of a layer's heads, which goes if its score is below `threshold`.
struct Judgement {
  Layer* layer;
  int64_t tail;  ///< The entry that is judged lies this many rows before each head's end.
  double threshold;
};

/// As editing::evict_below() for each, of which can_evict_together() is true. `scores` is [judgements, heads].
void evict_together(std::span<const Judgement> judgements, const at::Tensor& scores, std::string_view source);

/// A copy of each of `tensors` in memory of its own, which holds no other sequence's data alive.
std::vector<at::Tensor> copy_together(std::span<const at::Tensor> tensors);

/// PressState::push() for each layer, with its own of the `activations`.
void push_together(std::span<Layer> layers, const std::string& name, at::Tensor Activations::* activations,
                   int64_t limit);

}  // namespace batching
}  // namespace kvpress
