#include "model/gguf_checkpoint.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

using Names = std::map<std::string, std::string>;

/// From GGUF's names for the linear maps of a layer to transformers'. "*" stands for an expert's number.
Names map_names(const ModelConfig& config) {
  Names names{{"attn_output", "self_attn.o_proj"}};
  if (config.fused_projections) {
    names.insert({{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}, {"ffn_down", "mlp.down_proj"}});
    return names;
  }
  names.insert({{"attn_q", "self_attn.q_proj"}, {"attn_k", "self_attn.k_proj"}, {"attn_v", "self_attn.v_proj"}});
  if (config.experts.count == 0) {
    names.insert({{"ffn_gate", "mlp.gate_proj"}, {"ffn_up", "mlp.up_proj"}, {"ffn_down", "mlp.down_proj"}});
    return names;
  }
  names.insert({{"ffn_gate_inp", "mlp.gate"},
                {"ffn_gate_exps", "mlp.experts.*.gate_proj"},
                {"ffn_up_exps", "mlp.experts.*.up_proj"},
                {"ffn_down_exps", "mlp.experts.*.down_proj"}});
  return names;
}

/// The same for its norms.
Names norm_names(const Architecture& architecture) {
  Names names;
  if (architecture.input_norms) {
    names["attn_norm"] = "input_layernorm";
    names["ffn_norm"] = architecture.output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm";
  }
  if (architecture.output_norms) {
    names["post_attention_norm"] = "post_attention_layernorm";
    names["post_ffw_norm"] = "post_feedforward_layernorm";
  }
  if (architecture.head_norms != HeadNorms::none)
    names.insert({{"attn_q_norm", "self_attn.q_norm"}, {"attn_k_norm", "self_attn.k_norm"}});
  return names;
}

/// The same for all the tensors that this model would use. To drop any other would silently give another model.
Names tensor_names(const ModelConfig& config) {
  Names names{{"token_embd.weight", embedding_name},
              {"output.weight", head_name},
              {"output.bias", "lm_head.bias"},
              {"output_norm.weight", "model.norm.weight"}};
  const auto add_to_layers = [&](const Names& modules, std::string_view kind) {
    for (const auto& [theirs, ours] : modules) {
      for (size_t layer = 0; layer < config.info.layers.size(); ++layer)
        names[fmt::format("blk.{}.{}.{}", layer, theirs, kind)] =
            fmt::format("model.layers.{}.{}.{}", layer, ours, kind);
    }
  };
  add_to_layers(map_names(config), "weight");
  add_to_layers(map_names(config), "bias");
  add_to_layers(norm_names(config), "weight");
  return names;
}

bool is_part_of_config(std::string_view name) {
  return name == "rope_freqs.weight" || name == "rope_factors_long.weight" || name == "rope_factors_short.weight";
}

std::optional<ops::WeightType> blocks_of(GgufType type) {
  using enum ops::WeightType;
  static const std::map<GgufType, ops::WeightType> types{{GgufType::q8_0, q8_0}, {GgufType::q4_0, q4_0},
                                                         {GgufType::q5_0, q5_0}, {GgufType::q4_k, q4_k},
                                                         {GgufType::q5_k, q5_k}, {GgufType::q6_k, q6_k}};
  return types.contains(type) ? std::optional(types.at(type)) : std::nullopt;
}

/// `all` is [experts, rows, columns].
void add_each_expert(Checkpoint& checkpoint, const std::string& pattern, const StoredTensor& all) {
  const int64_t experts = checkpoint.config.experts.count;
  if (all.shape.size() != 3 || all.shape[0] != experts)
    fail("{}: {} is not a matrix for each of {} experts", checkpoint.source, all.name, experts);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const std::string name = std::string(pattern).replace(pattern.find('*'), 1, std::to_string(expert));
    checkpoint.tensors[name] = {
        .data = all.data[expert], .blocks = all.blocks, .shape = {all.shape[1], all.shape[2]}, .name = all.name};
  }
}

}  // namespace

StoredTensor stored_tensor(const Gguf& file, const GgufTensor& tensor) {
  StoredTensor stored{.blocks = blocks_of(tensor.type), .shape = tensor.shape, .name = tensor.name};
  std::vector<int64_t> byte_shape = tensor.shape;
  byte_shape.back() = std::ssize(tensor.bytes) / (c10::multiply_integers(tensor.shape) / tensor.shape.back());
  stored.data = at::from_blob(tensor.bytes.data(), byte_shape, [mapping = file.mapping()](void*) {}, at::kByte);
  if (tensor.type == GgufType::f32) stored.data = stored.data.view(at::kFloat);
  if (tensor.type == GgufType::f16) stored.data = stored.data.view(at::kHalf);
  if (tensor.type == GgufType::bf16) stored.data = stored.data.view(at::kBFloat16);
  return stored;
}

Checkpoint open_gguf(const std::filesystem::path& path) {
  const Gguf file(path);
  const Family& family = family_of_gguf(file["general.architecture"]);
  Checkpoint checkpoint{
      .config = read_gguf_config(file, family), .source = file.source(), .config_source = "its metadata"};
  const ModelInfo& info = checkpoint.config.info;
  const Names names = tensor_names(checkpoint.config);
  for (const GgufTensor& tensor : file.tensors()) {
    if (is_part_of_config(tensor.name)) continue;
    const auto found = names.find(tensor.name);
    if (found == names.end()) fail("{}: the tensor {:?} is not part of a supported model", file.source(), tensor.name);
    const std::string& name = found->second;
    StoredTensor stored = stored_tensor(file, tensor);
    if (family.gguf.interleaves_rope && name.find(".q_proj.") != name.npos) stored.interleaved_heads = info.query_heads;
    if (family.gguf.interleaves_rope && name.find(".k_proj.") != name.npos) stored.interleaved_heads = info.kv_heads;
    if (name.find('*') != name.npos) {
      add_each_expert(checkpoint, name, stored);
    } else {
      checkpoint.tensors[name] = std::move(stored);
    }
  }
  return checkpoint;
}

}  // namespace kvpress::detail
