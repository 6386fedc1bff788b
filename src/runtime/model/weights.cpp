#include "model/weights.hpp"

#include <ATen/ATen.h>

#include <cstring>

#include "core/fail.hpp"
#include "model/tensor_loader.hpp"

namespace kvpress::detail {
namespace {

/// Makes plain matrices the rows of one, so that a GPU needs one product for all. Where only some have a bias, the
/// others get zeros.
void stack(std::span<ops::Affine> parts) {
  const bool is_biased = std::ranges::any_of(parts, [](const ops::Affine& part) { return part.bias.defined(); });
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
  for (const auto& [weight, bias] : parts) {
    weights.push_back(weight.plain());
    if (is_biased) biases.push_back(bias.defined() ? bias : at::zeros({weight.rows()}, weight.plain().options()));
  }
  const at::Tensor weight = at::cat(weights);
  const at::Tensor bias = is_biased ? at::cat(biases) : at::Tensor();
  for (int64_t row = 0; ops::Affine& part : parts) {
    const int64_t rows = part.weight.rows();
    part = {ops::Matrix(weight.narrow(0, row, rows)), is_biased ? bias.narrow(0, row, rows) : bias};
    row += rows;
  }
}

/// Whether a checkpoint may hold a tensor that has no part in the next token's logits.
bool is_beside_the_decoder(std::string_view name) {
  if (name.ends_with("rotary_emb.inv_freq") || name.ends_with("position_ids")) return true;  // Computed anyway
  if (name.starts_with("model.")) name.remove_prefix(std::strlen("model."));
  // For images, for drafting further tokens, and for a value in reinforcement learning.
  constexpr std::array modules{"vision_tower.", "multi_modal_projector.", "mtp.", "mtp_layers.", "v_head."};
  return std::ranges::any_of(modules, [&](const char* start) { return name.starts_with(start); });
}

class Reader {
 public:
  Reader(const Checkpoint& checkpoint, WeightFormat format)
      : loader_(checkpoint, format), source_(checkpoint.source), config_(checkpoint.config), info_(config_.info) {}

  Weights all() {
    if (loader_.has(fmt::format("model.layers.{}.self_attn.o_proj.weight", info_.layers.size())))
      fail("{}: the checkpoint has more layers than the {} of config.json", source_, info_.layers.size());
    Weights weights;
    for (int64_t index = 0; index < std::ssize(info_.layers); ++index) weights.layers.push_back(layer(index));
    weights.final_norm = norm("model.norm", info_.hidden_size, info_.layers.back().device);
    add_vocabulary(weights);
    refuse_unused("");
    return weights;
  }

 private:
  /// To drop a tensor would silently give another model.
  void refuse_unused(const std::string& prefix) const {
    for (const std::string& name : loader_.unused(prefix)) {
      if (!is_beside_the_decoder(name))
        fail("{}: the tensor {:?} is not part of the model that config.json describes", source_, name);
    }
  }

  void add_vocabulary(Weights& weights) {
    const at::Device first = info_.layers.front().device;
    const at::Device last = info_.layers.back().device;
    const auto find = [&](const char* name) {
      return loader_.find(name, {config_.vocab_size, info_.hidden_size}, first);
    };
    // As in transformers, a stored head counts even where the config says that it is tied.
    const bool has_both = loader_.has(embedding_name) && loader_.has(head_name);
    if (!config_.tied_embeddings || (has_both && !loader_.are_same(embedding_name, head_name))) {
      weights.embedding = loader_.table(find(embedding_name), first);
      weights.head =
          affine("lm_head", config_.vocab_size, info_.hidden_size, last, config_.biases.head, MatrixRole::vocabulary);
      return;
    }
    // Of two tied matrices, a checkpoint may hold either.
    weights.embedding =
        loader_.matrix(find(loader_.has(head_name) ? head_name : embedding_name), MatrixRole::vocabulary, first);
    weights.head = {first == last ? weights.embedding : ops::Matrix(weights.embedding.plain().to(last)),
                    bias("lm_head", config_.vocab_size, last, config_.biases.head)};
  }

  at::Tensor norm(const std::string& name, int64_t size, at::Device device) {
    const at::Tensor weight = loader_.vector(name + ".weight", size, device, at::kFloat);
    return config_.norm_weights_less_one ? weight + 1 : weight;
  }

  at::Tensor bias(const std::string& name, int64_t size, at::Device device, bool is_allowed, bool is_required = false) {
    if (!is_required && !(is_allowed && loader_.has(name + ".bias"))) return {};
    return loader_.vector(name + ".bias", size, device, activation_type(info_.dtype, device));
  }

  ops::Affine affine(const std::string& name, int64_t out, int64_t in, at::Device device, bool may_have_bias,
                     MatrixRole role = MatrixRole::inner) {
    return {loader_.matrix(loader_.find(name + ".weight", {out, in}, device), role, device),
            bias(name, out, device, may_have_bias)};
  }

  /// Projections from the hidden states, which the checkpoint holds as one matrix if `fused_name` is given.
  template <size_t Count>
  std::array<ops::Affine, Count> group(const std::string& block, const char* fused_name,
                                       std::array<std::pair<const char*, int64_t>, Count> parts, at::Device device,
                                       bool may_have_bias, bool needs_bias = false) {
    int64_t total = 0;
    for (const auto& part : parts) total += part.second;
    const bool is_fused = fused_name != nullptr;
    std::array<ops::Affine, Count> result;
    int64_t row = 0;
    for (size_t i = 0; i < Count; ++i) {
      const int64_t rows = parts[i].second;
      const std::string name = block + (is_fused ? fused_name : parts[i].first);
      const int64_t stored_rows = is_fused ? total : rows;
      const TensorLoader::Source source = loader_.find(name + ".weight", {stored_rows, info_.hidden_size}, device);
      const at::Tensor biases = bias(name, stored_rows, device, may_have_bias, needs_bias);
      result[i] = {loader_.matrix(source.part(row, rows), MatrixRole::inner, device),
                   biases.defined() ? biases.narrow(0, row, rows) : biases};
      if (is_fused) row += rows;
    }
    if (!device.is_cpu()) stack(result);
    return result;
  }

  Mlp mlp(const std::string& prefix, int64_t inner, at::Device device) {
    const char* const fused_name = config_.shared_mlp          ? "input_linear"
                                   : config_.fused_projections ? "gate_up_proj"
                                                               : nullptr;
    const auto [gate, up] =
        group<2>(prefix, fused_name, {{{"gate_proj", inner}, {"up_proj", inner}}}, device, config_.biases.mlp);
    const std::string down = prefix + (config_.shared_mlp ? "output_linear" : "down_proj");
    return {gate, up, affine(down, info_.hidden_size, inner, device, config_.biases.mlp)};
  }

  /// From a checkpoint with two tensors for all of a layer's experts, as transformers 5 holds them.
  Mlp stacked_expert(const std::string& prefix, int64_t index, at::Device device) {
    const int64_t count = config_.experts.count;
    const int64_t inner = config_.experts.intermediate_size;
    const int64_t hidden = info_.hidden_size;
    const auto own = [&](const TensorLoader::Source& all, int64_t part, int64_t rows) {
      return ops::Affine{loader_.matrix(all.part(part * rows, rows), MatrixRole::inner, device)};
    };
    const TensorLoader::Source both = loader_.find(prefix + "gate_up_proj", {count, 2 * inner, hidden}, device);
    std::array pair{own(both, 2 * index, inner), own(both, 2 * index + 1, inner)};
    if (!device.is_cpu()) stack(pair);
    return {pair[0], pair[1], own(loader_.find(prefix + "down_proj", {count, hidden, inner}, device), index, hidden)};
  }

  void add_experts(LayerWeights& weights, const std::string& prefix, at::Device device) {
    weights.router = affine(prefix + "gate", config_.experts.count, info_.hidden_size, device, config_.biases.mlp,
                            MatrixRole::router);
    const bool are_stacked = loader_.has(prefix + "experts.gate_up_proj");
    for (int64_t index = 0; index < config_.experts.count; ++index) {
      weights.experts.push_back(
          are_stacked ? stacked_expert(prefix + "experts.", index, device)
                      : mlp(fmt::format("{}experts.{}.", prefix, index), config_.experts.intermediate_size, device));
    }
  }

  void add_norms(LayerWeights& weights, const std::string& prefix, at::Device device) {
    const auto of_hidden = [&](const char* name) { return norm(prefix + name, info_.hidden_size, device); };
    if (config_.input_norms) {
      weights.attention_norm = of_hidden("input_layernorm");
      // Llama calls the norm of the MLP's input after what comes before it.
      weights.mlp_norm = of_hidden(config_.output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm");
    }
    if (config_.output_norms) {
      weights.attention_output_norm = of_hidden("post_attention_layernorm");
      weights.mlp_output_norm = of_hidden("post_feedforward_layernorm");
    }
    if (config_.head_norms == HeadNorms::none) return;
    const bool is_whole = config_.head_norms == HeadNorms::all_together;
    weights.query_norm = norm(prefix + "self_attn.q_norm", (is_whole ? info_.query_heads : 1) * info_.head_dim, device);
    weights.key_norm = norm(prefix + "self_attn.k_norm", (is_whole ? info_.kv_heads : 1) * info_.head_dim, device);
  }

  LayerWeights layer(int64_t index) {
    const at::Device device = info_.layers[index].device;
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const int64_t queries = info_.query_heads * info_.head_dim;
    const int64_t keys = info_.kv_heads * info_.head_dim;
    const Biases& biases = config_.biases;
    LayerWeights weights{
        .query_key_value = group<3>(prefix + "self_attn.", config_.fused_projections ? "qkv_proj" : nullptr,
                                    {{{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}}}, device,
                                    biases.query_key_value, biases.query_key_value && biases.are_stated),
        .output = affine(prefix + "self_attn.o_proj", info_.hidden_size, queries, device, biases.attention_output)};
    add_norms(weights, prefix, device);
    if (config_.experts.serve(index)) {
      add_experts(weights, prefix + "mlp.", device);
    } else {
      weights.mlp = mlp(prefix + (config_.shared_mlp ? "shared_mlp." : "mlp."), config_.intermediate_size, device);
    }
    refuse_unused(prefix);
    return weights;
  }

  TensorLoader loader_;
  const std::string& source_;
  const ModelConfig& config_;
  const ModelInfo& info_;
};

}  // namespace

Weights load_weights(const Checkpoint& checkpoint, WeightFormat format) { return Reader(checkpoint, format).all(); }

LayerWeights adapted(const LayerWeights& weights, const Adapter& adapter, int64_t layer, at::ScalarType model_type) {
  LayerWeights result = weights;
  auto& [query, key, value] = result.query_key_value;
  std::map<std::string, ops::Affine*> maps{
      {"q_proj", &query}, {"k_proj", &key}, {"v_proj", &value}, {"o_proj", &result.output}};
  if (result.experts.empty())
    maps.insert({{"gate_proj", &result.mlp.gate}, {"up_proj", &result.mlp.up}, {"down_proj", &result.mlp.down}});
  // In the activations' type, where the CPU keeps a small change that 16 bits would round away.
  for (const auto& entry : maps) {
    ops::Matrix& weight = entry.second->weight;
    weight = ops::Matrix(weight.dense(activation_type(model_type, weight.device())));
  }
  for (const auto& [place, factors] : adapter.factors) {
    if (place.first != layer) continue;
    const auto found = maps.find(place.second);
    if (found == maps.end()) fail("an adapter changes {}, which this model does not have", place.second);
    const at::Tensor weight = found->second->weight.plain();
    const at::Tensor change = at::mm(upload(factors.up, weight.device()), upload(factors.down, weight.device()));
    if (change.sizes() != weight.sizes())
      fail("an adapter's {} in layer {} does not fit this model", place.second, layer);
    found->second->weight = ops::Matrix((weight + change).to(weight.scalar_type()));
  }
  return result;
}

}  // namespace kvpress::detail
