#include "model/weights.hpp"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <cstring>
#include <kvpress/core/safetensors.hpp>
#include <set>

#include "core/fail.hpp"
#include "core/json.hpp"

namespace kvpress::detail {
namespace {

constexpr const char* embedding_name = "model.embed_tokens.weight";
constexpr const char* head_name = "lm_head.weight";

std::set<std::string> shard_names(const std::filesystem::path& folder) {
  const std::filesystem::path index = folder / "model.safetensors.index.json";
  if (exists(folder / "model.safetensors")) return {"model.safetensors"};
  if (!exists(index)) fail("{} has neither model.safetensors nor model.safetensors.index.json", folder.string());
  const Json document = read_json(index);
  const Field map = Field(document, index)["weight_map"];
  std::set<std::string> names;
  for (const auto& entry : map.json().items()) {
    const std::string& name = map[entry.key()].text();
    if (name.find('/') != std::string::npos) map[entry.key()].refuse("must name a file in the same folder");
    names.insert(name);
  }
  return names;
}

std::string standard_name(const std::string& name) {
  if (name.starts_with("language_model.")) return name.substr(std::strlen("language_model."));
  if (name.starts_with("model.language_model.")) return "model." + name.substr(std::strlen("model.language_model."));
  const bool bare = name.starts_with("layers.") || name.starts_with("embed_tokens.") || name.starts_with("norm.");
  return bare ? "model." + name : name;
}

/// Where only some have a bias, the others get zeros.
ops::Projection stacked(std::span<const ops::Projection> parts) {
  const bool is_biased = std::ranges::any_of(parts, [](const ops::Projection& part) { return part.bias.defined(); });
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
  for (const auto& [weight, bias] : parts) {
    weights.push_back(weight);
    if (is_biased) biases.push_back(bias.defined() ? bias : at::zeros({weight.size(0)}, weight.options()));
  }
  return {at::cat(weights), is_biased ? at::cat(biases) : at::Tensor()};
}

class Reader {
 public:
  Reader(const TensorMap& tensors, const std::filesystem::path& folder, const ModelConfig& config)
      : tensors_(&tensors), folder_(folder.string()), config_(config), info_(config.info) {}
  /// Without a checkpoint, it draws each tensor.
  explicit Reader(const ModelConfig& config) : config_(config), info_(config.info) {}

  Weights all() const {
    const at::Device first = info_.layers.front().device;
    const at::Device last = info_.layers.back().device;
    // Of two tied matrices, a checkpoint may hold either.
    const bool only_head = config_.tied_embeddings && is_stored(head_name) && !is_stored(embedding_name);
    Weights weights{.embedding = get(only_head ? head_name : embedding_name, {config_.vocab_size, info_.hidden_size},
                                     first, info_.dtype)};
    for (int64_t index = 0; index < std::ssize(info_.layers); ++index) weights.layers.push_back(layer(index));
    if (is_stored(fmt::format("model.layers.{}.input_layernorm.weight", info_.layers.size()))) {
      fail("{}: the checkpoint has more layers than the {} of config.json", folder_, info_.layers.size());
    }
    weights.final_norm = norm("model.norm", info_.hidden_size, last);
    weights.head = only_head || serves_as_head(weights.embedding)
                       ? ops::Projection{weights.embedding.to(last)}
                       : projection("lm_head", config_.vocab_size, info_.hidden_size, last);
    return weights;
  }

 private:
  bool is_stored(const std::string& name) const { return tensors_ != nullptr && tensors_->contains(name); }

  /// As in transformers, a stored head counts even where the config says that it is tied.
  bool serves_as_head(const at::Tensor& embedding) const {
    if (!config_.tied_embeddings) return false;
    if (!is_stored(head_name)) return true;
    const at::Tensor& original = tensors_->at(embedding_name);
    // Of an embedding that stays in the mapped file only the rows in use are read, so sharing it would save nothing.
    if (embedding.is_same(original)) return false;
    const at::Tensor& head = stored(head_name, original.sizes());
    return head.scalar_type() == original.scalar_type() &&
           std::memcmp(head.const_data_ptr(), original.const_data_ptr(), head.nbytes()) == 0;
  }

  at::Tensor get(const std::string& name, at::IntArrayRef shape, at::Device device, at::ScalarType type) const {
    if (tensors_ != nullptr) return stored(name, shape).to(device, type);
    // As transformers starts a model, which keeps its activations finite.
    return at::empty(shape, at::TensorOptions(device).dtype(type)).normal_(name.ends_with("norm.weight") ? 1 : 0, 0.02);
  }

  const at::Tensor& stored(const std::string& name, at::IntArrayRef shape) const {
    const auto found = tensors_->find(name);
    if (found == tensors_->end()) fail("{}: the checkpoint lacks the tensor {}", folder_, name);
    if (found->second.sizes() != shape) {
      fail("{}: {} has the shape [{}], but config.json implies [{}]", folder_, name,
           fmt::join(found->second.sizes(), ", "), fmt::join(shape, ", "));
    }
    if (!found->second.is_floating_point()) fail("{}: {} is not of a floating type", folder_, name);
    return found->second;
  }

  at::Tensor norm(const std::string& name, int64_t size, at::Device device) const {
    const at::Tensor weight = get(name + ".weight", {size}, device, at::kFloat);
    return config_.norm_weights_less_one ? weight + 1 : weight;
  }

  ops::Projection projection(const std::string& name, int64_t out, int64_t in, at::Device device,
                             bool biased = false) const {
    ops::Projection result{get(name + ".weight", {out, in}, device, info_.dtype)};
    if (biased || is_stored(name + ".bias")) {
      result.bias = get(name + ".bias", {out}, device, activation_type(info_.dtype, device));
    }
    return result;
  }

  /// Projections from the hidden states, which the checkpoint may hold as one matrix. A GPU gets them as one in any
  /// case, so that they take one product. A CPU reads them where they lie in the file.
  template <size_t Count>
  std::array<ops::Projection, Count> group(const std::string& block, const char* fused_name,
                                           std::array<std::pair<const char*, int64_t>, Count> parts, at::Device device,
                                           bool biased) const {
    int64_t total = 0;
    for (const auto& part : parts) total += part.second;
    std::array<ops::Projection, Count> result;
    ops::Projection whole;
    if (config_.fused_projections) {
      whole = projection(block + fused_name, total, info_.hidden_size, device);
    } else {
      for (size_t i = 0; i < Count; ++i)
        result[i] = projection(block + parts[i].first, parts[i].second, info_.hidden_size, device, biased);
      if (device.is_cpu()) return result;
      whole = stacked(result);
    }
    int64_t row = 0;
    for (size_t i = 0; i < Count; row += parts[i++].second) {
      const auto rows = [&](const at::Tensor& all) {
        return all.defined() ? all.narrow(0, row, parts[i].second) : all;
      };
      result[i] = {rows(whole.weight), rows(whole.bias)};
    }
    return result;
  }

  LayerWeights layer(int64_t index) const {
    const at::Device device = info_.layers[index].device;
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const int64_t hidden = info_.hidden_size;
    const int64_t queries = info_.query_heads * info_.head_dim;
    const int64_t keys = info_.kv_heads * info_.head_dim;
    const int64_t inner = config_.intermediate_size;
    const auto [gate, up] =
        group<2>(prefix + "mlp.", "gate_up_proj", {{{"gate_proj", inner}, {"up_proj", inner}}}, device, false);
    LayerWeights weights{.attention_norm = norm(prefix + "input_layernorm", hidden, device),
                         .query_key_value = group<3>(prefix + "self_attn.", "qkv_proj",
                                                     {{{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}}},
                                                     device, config_.attention_bias),
                         .output = projection(prefix + "self_attn.o_proj", hidden, queries, device),
                         .mlp_norm = norm(prefix + "post_attention_layernorm", hidden, device),
                         .gate = gate,
                         .up = up,
                         .down = projection(prefix + "mlp.down_proj", hidden, inner, device)};
    if (config_.head_norms) {
      weights.query_norm = norm(prefix + "self_attn.q_norm", info_.head_dim, device);
      weights.key_norm = norm(prefix + "self_attn.k_norm", info_.head_dim, device);
    }
    if (config_.output_norms) {
      // Here post_attention_layernorm is what its name says, and the MLP's input has another.
      weights.attention_output_norm = weights.mlp_norm;
      weights.mlp_norm = norm(prefix + "pre_feedforward_layernorm", hidden, device);
      weights.mlp_output_norm = norm(prefix + "post_feedforward_layernorm", hidden, device);
    }
    return weights;
  }

  const TensorMap* tensors_ = nullptr;
  std::string folder_;
  const ModelConfig& config_;
  const ModelInfo& info_;
};

}  // namespace

TensorMap map_checkpoint(const std::filesystem::path& folder) {
  TensorMap tensors;
  for (const std::string& shard : shard_names(folder)) {
    for (const auto& [name, tensor] : read_safetensors(folder / shard).tensors) {
      if (!tensors.emplace(standard_name(name), tensor).second) fail("{}: two shards hold {}", folder.string(), name);
    }
  }
  return tensors;
}

at::ScalarType stored_type(const TensorMap& tensors, const std::filesystem::path& folder) {
  for (const char* const name : {embedding_name, head_name}) {
    if (tensors.contains(name)) return tensors.at(name).scalar_type();
  }
  fail("{}: the checkpoint lacks the tensor {}", folder.string(), embedding_name);
}

Weights arrange_weights(const TensorMap& tensors, const std::filesystem::path& folder, const ModelConfig& config) {
  return Reader(tensors, folder, config).all();
}

Weights random_weights(const ModelConfig& config) { return Reader(config).all(); }

LayerWeights adapted(const LayerWeights& weights, const Adapter& adapter, int64_t layer) {
  LayerWeights result = weights;
  auto& [query, key, value] = result.query_key_value;
  const std::map<std::string, ops::Projection*> projections{
      {"q_proj", &query},          {"k_proj", &key},        {"v_proj", &value},         {"o_proj", &result.output},
      {"gate_proj", &result.gate}, {"up_proj", &result.up}, {"down_proj", &result.down}};
  // In the activations' type, where the CPU keeps a small change that 16 bits would round away.
  for (const auto& entry : projections) {
    at::Tensor& weight = entry.second->weight;
    weight = weight.to(activation_type(weight.scalar_type(), weight.device()));
  }
  for (const auto& [place, factors] : adapter.factors) {
    if (place.first != layer) continue;
    const auto found = projections.find(place.second);
    if (found == projections.end()) fail("an adapter changes {}, which this model does not have", place.second);
    at::Tensor& weight = found->second->weight;
    const at::Tensor change = at::mm(upload(factors.up, weight.device()), upload(factors.down, weight.device()));
    if (change.sizes() != weight.sizes())
      fail("an adapter's {} in layer {} does not fit this model", place.second, layer);
    weight = (weight + change).to(weight.scalar_type());
  }
  return result;
}

}  // namespace kvpress::detail
