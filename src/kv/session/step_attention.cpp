#include "session/step_attention.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/attention.hpp>

#include "ops/checks.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/dense_attention.hpp"

namespace kvpress::detail {

/// A window that hides nothing yet would only keep a GPU from its quickest kernels.
int64_t StepAttention::window_of(int64_t layer) const {
  const int64_t window = batch_.model().layers[layer].sliding_window;
  const auto outgrows = [&](const StepMember& member) { return member.next_position() > window; };
  return std::ranges::any_of(batch_.members(), outgrows) ? window : 0;
}

at::Tensor StepAttention::run(int64_t layer, BatchActivations& activations, const ops::detail::HeadTransform& transform,
                              bool attends) {
  const Activations& all = activations.all();
  if (transform.cos.defined()) ops::detail::prepare_heads(all.queries, all.keys, transform);
  size_t parts = 0;
  for (const StepMember& member : batch_.members()) {
    LayerCache& cache = member.layer(layer).cache;
    cache.tail().append(activations.of(member).keys, activations.of(member).values, member.first_position());
    parts += cache.sealed().size() + cache.rounded().size();
  }
  if (!attends) return {};
  sealed_rows_.clear();
  sealed_rows_.reserve(parts);  // The sequences point into it.
  c10::SmallVector<ops::AttentionSequence, 8> sequences;
  for (const StepMember& member : batch_.members()) {
    const LayerCache& cache = member.layer(layer).cache;
    const size_t first = sealed_rows_.size();
    cache.add_sealed_rows(sealed_rows_);
    sequences.push_back({cache.tail().rows(), member.intake.tokens, std::span(sealed_rows_).subspan(first)});
  }
  at::Tensor output = ops::attention(all.queries, sequences, {batch_.model().scale_of(layer), window_of(layer)});
  if (batch_.rows() >= ops::least_cudnn_tokens && ops::has_cudnn_failed())
    batch_.warn("cuDNN's attention failed, perhaps for want of NVRTC, so long prefills go on without it, more slowly");
  sealed_rows_.clear();  // They hold planes that the window may be about to free.
  return output;
}

bool TableAttention::serves(const StepBatch& batch, int64_t layer) {
  const auto takes_one = [](const StepMember& member) { return member.intake.tokens == 1; };
  return ops::gpu_ops_for(batch.model().layers[layer].device) != nullptr &&
         batch.model().shape_of(layer).head_dim <= ops::cuda::backend()->max_head_dim &&
         std::ranges::all_of(batch.members(), takes_one);
}

bool TableAttention::fill(ops::DecodeTable& table, std::span<const int64_t> layers) {
  const HeadShape shape = batch_.model().shape_of(layers[0]);
  table.start({.device = batch_.members()[0].layer(layers[0]).cache.tail().device(),
               .layers = std::ssize(layers),
               .heads = shape.kv_heads,
               .group = shape.group_size(),
               .dim = shape.head_dim});
  for (const int64_t layer : layers) {
    c10::SmallVector<ops::DecodingSequence, 8> sequences;
    for (const StepMember& member : batch_.members()) {
      LayerCache& cache = member.layer(layer).cache;
      cache.tail().reserve(1);  // Only a member that has failed can lack the room by now.
      sequences.push_back({.tail = cache.tail().rows(),
                           .sealed = &cache.sealed_list(),
                           .columns = cache.tail().planes().subspan(CachePart::first_column),
                           .position = member.first_position()});
    }
    table.add_layer(sequences, window_of(layer));
  }
  return table.upload();
}

void TableAttention::check(int64_t layer, const Activations& all, const ops::detail::HeadTransform& transform) const {
  ops::detail::check_heads_to_prepare(all.queries, all.keys, transform);
  const at::Device device = batch_.members()[0].layer(layer).cache.tail().device();
  ops::expect(all.keys.device() == device, "append", "keys on the cache's device", all.keys);
  ops::expect(ops::is_heads(all.values) && all.values.device() == device, "append", "values like the keys", all.values);
}

at::Tensor TableAttention::run(int64_t layer, BatchActivations& activations,
                               const ops::detail::HeadTransform& transform, bool attends) {
  if (!serves(batch_, layer)) return StepAttention::run(layer, activations, transform, attends);
  const Activations& all = activations.all();
  check(layer, all, transform);
  if (!table_) table_ = ops::gpu_ops_for(all.keys.device())->decode_table();
  fill(*table_, {&layer, 1});
  table_->append(0, all.queries, all.keys, all.values, transform);
  note_table_appended(batch_, layer);
  if (!attends) return {};
  at::Tensor output = at::empty(all.queries.sizes(), all.queries.options());
  table_->attend(0, all.queries, batch_.model().scale_of(layer), output);
  return output;
}

void note_table_appended(StepBatch& batch, int64_t layer) {
  for (const StepMember& member : batch.members())
    member.layer(layer).cache.tail().note_appended(1, member.first_position());
}

}  // namespace kvpress::detail
