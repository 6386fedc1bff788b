#include "model/decoder.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/detail/rowwise.hpp>
#include <kvpress/session/step.hpp>

#include "core/no_autograd.hpp"
#include "model/experts.hpp"

namespace kvpress::detail {
namespace {

using ops::detail::rms_norm;

/// A long context goes through the MLP in blocks, which bounds its wide intermediate.
int64_t block_rows(const at::Tensor& hidden) { return hidden.is_cpu() ? 1024 : 16384; }

at::Tensor of_layer(const at::Tensor& by_layer, int64_t index) {
  return by_layer.defined() ? by_layer[index] : by_layer;
}

/// One norm over all of a token's `heads` ([tokens, heads, dim], strided), in place.
void norm_all_heads(const at::Tensor& heads, const at::Tensor& weight, double epsilon, const Workspace& space) {
  const auto scratch = [&](int64_t index) {
    const std::array shape{heads.size(0), weight.size(0)};
    if (!space.joined_heads.defined()) return at::empty(shape, heads.options());
    return space.joined_heads[index].view({-1}).narrow(0, 0, heads.numel()).view(shape);
  };
  heads.copy_(rms_norm(scratch(0).copy_(heads.flatten(1)), weight, epsilon, scratch(1)).view(heads.sizes()));
}

}  // namespace

at::Tensor Decoder::embed(const Pass& pass, const Workspace& space) const {
  const at::Device device = weights.embedding.device();
  const at::ScalarType type = activation_type(config.info.dtype, device);
  if (pass.embeddings.defined())
    return upload(pass.embeddings, device).to(type, /*non_blocking=*/false, /*copy=*/true).contiguous();
  at::Tensor hidden = space.hidden;
  if (space.tokens.defined()) {
    at::index_select_out(hidden, weights.embedding.plain(), 0, space.tokens);
  } else {
    hidden = weights.embedding.look_up(pass.tokens, type);
  }
  if (config.embedding_multiplier != 1) hidden.mul_(config.embedding_multiplier);
  if (!config.scaled_embeddings) return hidden;
  // Gemma was trained with this factor rounded to its type.
  return hidden.mul_(at::scalar_tensor(std::sqrt(config.info.hidden_size), config.info.dtype).item<double>());
}

at::Tensor Decoder::query_scales(const at::Tensor& positions) const {
  if (!config.query_growth) return {};
  const at::Tensor rounds = positions.div(config.query_growth->length, "floor").to(at::kFloat);
  return (1 + config.query_growth->beta * rounds.log1p()).view({-1, 1, 1});
}

Activations Decoder::activations(const LayerWeights& layer, const at::Tensor& input,
                                 const at::Tensor& projected) const {
  const ModelInfo& info = config.info;
  const auto heads = [&](int64_t first, int64_t count) {
    return projected.as_strided({projected.size(0), count, info.head_dim}, {projected.size(1), info.head_dim, 1},
                                projected.storage_offset() + first * info.head_dim);
  };
  return {.queries = heads(0, info.query_heads),
          .keys = heads(info.query_heads, info.kv_heads),
          .values = heads(info.query_heads + info.kv_heads, info.kv_heads),
          .hidden_states = input,
          .output_projection = layer.output.weight.plain()};
}

Activations Decoder::project(const LayerWeights& layer, int64_t index, const at::Tensor& hidden,
                             const at::Tensor& scales, const Workspace& space) const {
  const at::Tensor kept_input = of_layer(space.attention_inputs, index);
  at::Tensor input;
  if (config.input_norms) {
    input = rms_norm(hidden, layer.attention_norm, config.norm_epsilon, kept_input);
  } else {
    input = kept_input.defined() ? kept_input.copy_(hidden) : hidden.clone();  // Presses read it later.
  }
  Activations result =
      activations(layer, input, ops::linear_into(of_layer(space.projections, index), input, layer.query_key_value));
  if (config.head_norms == HeadNorms::all_together) {
    norm_all_heads(result.queries, layer.query_norm, config.norm_epsilon, space);
    norm_all_heads(result.keys, layer.key_norm, config.norm_epsilon, space);
  }
  if (scales.defined()) result.queries.mul_(upload(scales, hidden.device()));
  return result;
}

void Decoder::add_block(const at::Tensor& hidden, const at::Tensor& input, const ops::Affine& map,
                        const at::Tensor& output_norm, const Workspace& space) const {
  if (!output_norm.defined() && config.residual_multiplier == 1) return ops::add_linear(hidden, input, map);
  const at::Tensor output = ops::linear_into(space.block_output, input, {&map, 1});
  if (output_norm.defined()) return ops::detail::add_rms_norm(hidden, output, output_norm, config.norm_epsilon);
  hidden.add_(output, config.residual_multiplier);
}

void Decoder::add_mlp(const LayerWeights& layer, const at::Tensor& hidden, const Workspace& space) const {
  const at::Tensor input =
      config.input_norms ? rms_norm(hidden, layer.mlp_norm, config.norm_epsilon, space.normed) : hidden;
  if (!layer.experts.empty()) {
    hidden.add_(mix_experts(input, layer, config));
    return;
  }
  const at::Tensor gated =
      ops::gated_linear_into(space.gated, space.gate_and_up, input, layer.mlp.gate, layer.mlp.up, config.activation);
  add_block(hidden, gated, layer.mlp.down, layer.mlp_output_norm, space);
}

void Decoder::finish_layer(const LayerWeights& layer, const at::Tensor& hidden, const at::Tensor& attended,
                           const Workspace& space) const {
  const int64_t tokens = hidden.size(0);
  const int64_t block = space.normed.defined() ? tokens : block_rows(hidden);
  for (int64_t first = 0; first < tokens; first += block) {
    const auto rows = [&](const at::Tensor& all) { return tokens <= block ? all : all.slice(0, first, first + block); };
    const at::Tensor own = rows(hidden);
    add_block(own, rows(attended), layer.output, layer.attention_output_norm, space);
    add_mlp(layer, own, space);
  }
}

at::Tensor Decoder::run(Step& step, const Pass& pass, std::span<const int64_t> rows, const Pause& pause,
                        const Workspace& space) const {
  const at::Tensor hidden = run_layers(step, pass, rows, pause, space);
  return hidden.defined() ? logits_of(hidden, space) : hidden;
}

at::Tensor Decoder::run_layers(Step& step, const Pass& pass, std::span<const int64_t> rows, const Pause& pause,
                               const Workspace& space) const {
  const detail::NoAutograd no_autograd;
  const int64_t layers = std::ssize(weights.layers);
  at::Tensor hidden = embed(pass, space);
  const at::Tensor scales = space.query_scales.defined() ? space.query_scales : query_scales(step.positions());
  for (int64_t index = 0; index < layers; ++index) {
    if (pause) pause();
    std::optional<LayerWeights> changed;
    if (pass.adapter != nullptr) changed = adapted(weights.layers[index], *pass.adapter, index, config.info.dtype);
    const LayerWeights& layer = changed ? *changed : weights.layers[index];
    const BeforeRope before_rope = config.head_norms == HeadNorms::each_head
                                       ? BeforeRope{layer.query_norm, layer.key_norm, config.norm_epsilon}
                                       : BeforeRope();
    const bool is_last = index == layers - 1;
    hidden = upload(hidden, config.info.layers[index].device);
    if (is_last && rows.empty()) {
      step.observe(index, project(layer, index, hidden, scales, space), before_rope);
      return {};
    }
    at::Tensor attended =
        step.attend(index, project(layer, index, hidden, scales, space), before_rope).view({step.tokens(), -1});
    if (is_last && std::ssize(rows) < step.tokens()) {
      const at::Tensor wanted = upload(at::tensor(at::ArrayRef(rows.data(), rows.size())), hidden.device());
      hidden = hidden.index_select(0, wanted);
      attended = attended.index_select(0, wanted);
    }
    finish_layer(layer, hidden, attended, space);
  }
  return hidden;
}

at::Tensor Decoder::logits_of(const at::Tensor& hidden, const Workspace& space) const {
  const detail::NoAutograd no_autograd;
  const at::Tensor normed = rms_norm(hidden, weights.final_norm, config.norm_epsilon, space.normed);
  const at::Tensor logits = ops::linear_into(space.head_output, normed, {&weights.head, 1});
  if (config.logit_divisor != 1) logits.div_(config.logit_divisor);
  return space.logits.defined() ? space.logits.copy_(logits) : logits.to(at::kFloat);
}

}  // namespace kvpress::detail
