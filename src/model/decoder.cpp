#include "model/decoder.hpp"

#include <ATen/ATen.h>

#include <kvpress/ops/detail/rowwise.hpp>
#include <kvpress/session/step.hpp>

#include "core/no_autograd.hpp"

namespace kvpress::detail {
namespace {

using ops::detail::rms_norm;

/// A long context goes through the MLP in blocks, which bounds its wide intermediate.
int64_t block_rows(const at::Tensor& hidden) { return hidden.is_cpu() ? 1024 : 16384; }

}  // namespace

at::Tensor Decoder::embed(const Pass& pass) const {
  const at::Device device = weights.embedding.device();
  const at::ScalarType type = activation_type(config.info.dtype, device);
  if (pass.embeddings.defined())
    return upload(pass.embeddings, device).to(type, /*non_blocking=*/false, /*copy=*/true).contiguous();
  const at::Tensor ids = upload(at::tensor(at::ArrayRef(pass.tokens.data(), pass.tokens.size())), device);
  at::Tensor hidden = weights.embedding.index_select(0, ids).to(type);
  if (!config.scaled_embeddings) return hidden;
  // Gemma was trained with this factor rounded to its type.
  return hidden.mul_(at::scalar_tensor(std::sqrt(config.info.hidden_size), config.info.dtype).item<double>());
}

Activations Decoder::project(const LayerWeights& layer, const at::Tensor& hidden, const Rope::Angles& angles) const {
  const ModelInfo& info = config.info;
  const at::Tensor input = rms_norm(hidden, layer.attention_norm, config.norm_epsilon);
  const at::Tensor all = ops::linear(input, layer.query_key_value);
  const auto heads = [&](int64_t first, int64_t count) {
    return all.as_strided({all.size(0), count, info.head_dim}, {all.size(1), info.head_dim, 1}, first * info.head_dim);
  };
  Activations result{heads(0, info.query_heads), heads(info.query_heads, info.kv_heads),
                     heads(info.query_heads + info.kv_heads, info.kv_heads), input, layer.output.weight};
  if (config.head_norms) {
    ops::detail::rms_norm_heads(result.queries, layer.query_norm, config.norm_epsilon);
    ops::detail::rms_norm_heads(result.keys, layer.key_norm, config.norm_epsilon);
  }
  ops::detail::rotate(heads(0, info.query_heads + info.kv_heads), angles.cos, angles.sin);
  return result;
}

void Decoder::add_block(const at::Tensor& hidden, const at::Tensor& input, const ops::Projection& projection,
                        const at::Tensor& output_norm) const {
  if (!output_norm.defined()) return ops::add_linear(hidden, input, projection);
  hidden.add_(rms_norm(ops::linear(input, {&projection, 1}), output_norm, config.norm_epsilon));
}

void Decoder::finish_layer(const LayerWeights& layer, const at::Tensor& hidden, const at::Tensor& attended) const {
  const int64_t tokens = hidden.size(0);
  const int64_t block = block_rows(hidden);
  for (int64_t first = 0; first < tokens; first += block) {
    const auto rows = [&](const at::Tensor& all) { return tokens <= block ? all : all.slice(0, first, first + block); };
    const at::Tensor own = rows(hidden);
    add_block(own, rows(attended), layer.output, layer.attention_output_norm);
    const at::Tensor input = rms_norm(own, layer.mlp_norm, config.norm_epsilon);
    add_block(own, ops::gated_linear(input, layer.gate, layer.up, config.activation), layer.down,
              layer.mlp_output_norm);
  }
}

at::Tensor Decoder::run(Step& step, const Pass& pass, std::span<const int64_t> rows, const Progress& progress) const {
  const detail::NoAutograd no_autograd;
  const int64_t layers = std::ssize(weights.layers);
  at::Tensor hidden = embed(pass);
  for (int64_t index = 0; index < layers; ++index) {
    if (progress) progress(static_cast<double>(index) / static_cast<double>(layers));
    std::optional<LayerWeights> changed;
    if (pass.adapter != nullptr) changed = adapted(weights.layers[index], *pass.adapter, index);
    const LayerWeights& layer = changed ? *changed : weights.layers[index];
    const bool is_last = index == layers - 1;
    hidden = upload(hidden, config.info.layers[index].device);
    if (is_last && rows.empty()) {
      step.observe(index, project(layer, hidden, step.angles(index)));
      return {};
    }
    at::Tensor attended = step.attend(index, project(layer, hidden, step.angles(index))).view({step.tokens(), -1});
    if (is_last && std::ssize(rows) < step.tokens()) {
      const at::Tensor wanted = upload(at::tensor(at::ArrayRef(rows.data(), rows.size())), hidden.device());
      hidden = hidden.index_select(0, wanted);
      attended = attended.index_select(0, wanted);
    }
    finish_layer(layer, hidden, attended);
  }
  return ops::linear(rms_norm(hidden, weights.final_norm, config.norm_epsilon), {&weights.head, 1}).to(at::kFloat);
}

}  // namespace kvpress::detail
