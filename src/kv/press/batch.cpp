#include <kvpress/press/batch.hpp>

#include "ops/batch_edits.hpp"
#include "press/batch_scores.hpp"
#include "press/selection.hpp"

namespace kvpress::detail {
namespace {

/// The layers' rows of one kind of activation, one after another. Undefined if the press did not ask for them.
at::Tensor joined_rows(std::span<const Layer> layers, at::Tensor Activations::* kind) {
  if (!(layers[0].activations().*kind).defined()) return {};
  std::vector<at::Tensor> rows;
  for (const Layer& layer : layers) rows.push_back(layer.activations().*kind);
  return at::cat(rows);
}

ops::ColumnRows stored_in_tail(const Layer& layer, const Scorer& scorer) {
  const CachePart& tail = LayerAccess::exact_tail(layer);
  return {tail.plane(tail.find_column(LayerAccess::spec(scorer))), {tail.segments().begin(), tail.segments().end()}};
}

}  // namespace

at::Tensor score_newest_together(std::span<const Layer> layers, const Scorer& scorer) {
  // To such a scorer, the tokens of many sequences may pass for one sequence's.
  LayerParts parts = LayerAccess::parts(layers[0]);
  parts.next_position = std::ssize(layers);
  const Layer all(std::make_shared<const LayerParts>(parts), Phase::generated,
                  {.keys = joined_rows(layers, &Activations::keys),
                   .values = joined_rows(layers, &Activations::values),
                   .hidden_states = joined_rows(layers, &Activations::hidden_states)});
  return LayerAccess::entering(all).score(scorer).t().clone(at::MemoryFormat::Contiguous);
}

bool has_stored_scores(const Layer& layer, const Scorer& scorer) {
  return LayerAccess::parts(layer).cache->has_open_column(LayerAccess::spec(scorer));
}

void store_scores_together(std::span<const Layer> layers, const Scorer& scorer, const at::Tensor& scores) {
  std::vector<ops::ColumnRows> tails;
  for (const Layer& layer : layers) tails.push_back(stored_in_tail(layer, scorer));
  ops::write_newest(tails, scores);
}

}  // namespace kvpress::detail

namespace kvpress::batching {

using detail::LayerAccess;

at::Tensor rank_newest_together(std::span<const Layer> layers, const Scorer& scorer) {
  std::vector<ops::ScoredSequence> sequences;
  for (const Layer& layer : layers) {
    sequences.push_back(LayerAccess::parts(layer).cache->frozen_column(LayerAccess::spec(scorer)));
    sequences.back().push_back(detail::stored_in_tail(layer, scorer));
  }
  return ops::rank_of_newest(sequences);
}

bool can_evict_together(const Layer& layer, int64_t tail) {
  return tail <= LayerAccess::exact_tail(layer).coverage().unbroken_tail;
}

void evict_together(std::span<const Judgement> judgements, const at::Tensor& scores, std::string_view source) {
  std::vector<ops::JudgedTail> tails;
  for (const auto& [layer, tail, threshold] : judgements) {
    const detail::CachePart& part = LayerAccess::exact_tail(*layer);
    tails.push_back({part.planes(), part.segments(), tail, static_cast<float>(threshold)});
  }
  const at::Tensor outcomes = ops::evict_judged(tails, scores.contiguous());
  const std::string message = detail::nan_message(*judgements[0].layer, source);
  for (int64_t i = 0; i < std::ssize(judgements); ++i) {
    detail::LayerCache& cache = *LayerAccess::parts(*judgements[i].layer).cache;
    const at::Tensor own = outcomes[i];
    cache.note_undecided_tokens(judgements[i].tail - 1);
    cache.tail().note_evicted(judgements[i].tail - 1, own.slice(0, 1), own.slice(0, 0, 1), message);
  }
}

std::vector<at::Tensor> copy_together(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> copies;
  // Flat, because CUDA makes one launch of them only if their strides are equal.
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(at::empty(tensor.sizes(), tensor.options()));
    if (tensor.numel() == 0) continue;
    targets.push_back(copies.back().view({-1}));
    sources.push_back(tensor.reshape({-1}));
  }
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
  return copies;
}

void push_together(std::span<Layer> layers, const std::string& name, at::Tensor Activations::* activations,
                   int64_t limit) {
  if (limit <= 0) {
    for (Layer& layer : layers) layer.state().erase(name);
    return;
  }
  std::vector<at::Tensor> rows;
  for (const Layer& layer : layers) rows.push_back(layer.activations().*activations);
  const std::vector<at::Tensor> copies = copy_together(rows);
  for (size_t i = 0; i < layers.size(); ++i) LayerAccess::push_own(layers[i].state(), name, copies[i], limit);
}

}  // namespace kvpress::batching
