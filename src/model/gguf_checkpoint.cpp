#include "model/gguf_checkpoint.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

using Names = std::map<std::string, std::string>;

/// From GGUF's names for a layer's modules to transformers'. "*" stands for an expert's number.
Names module_names(const Architecture& architecture) {
  const bool has_four_norms = architecture.input_norms && architecture.output_norms;
  return {{"attn_norm", "input_layernorm"},
          {"attn_q", "self_attn.q_proj"},
          {"attn_k", "self_attn.k_proj"},
          {"attn_v", "self_attn.v_proj"},
          {"attn_qkv", "self_attn.qkv_proj"},
          {"attn_q_norm", "self_attn.q_norm"},
          {"attn_k_norm", "self_attn.k_norm"},
          {"attn_output", "self_attn.o_proj"},
          {"post_attention_norm", "post_attention_layernorm"},
          {"ffn_norm", has_four_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm"},
          {"ffn_gate", "mlp.gate_proj"},
          {"ffn_up", architecture.fused_projections ? "mlp.gate_up_proj" : "mlp.up_proj"},
          {"ffn_down", "mlp.down_proj"},
          {"post_ffw_norm", "post_feedforward_layernorm"},
          {"ffn_gate_inp", "mlp.gate"},
          {"ffn_gate_exps", "mlp.experts.*.gate_proj"},
          {"ffn_up_exps", "mlp.experts.*.up_proj"},
          {"ffn_down_exps", "mlp.experts.*.down_proj"}};
}

/// The same for all of a model's tensors.
Names tensor_names(const ModelConfig& config) {
  Names names{{"token_embd.weight", embedding_name},
              {"output.weight", head_name},
              {"output.bias", "lm_head.bias"},
              {"output_norm.weight", "model.norm.weight"}};
  for (const auto& [theirs, ours] : module_names(config)) {
    for (size_t layer = 0; layer < config.info.layers.size(); ++layer) {
      for (const char* const kind : {"weight", "bias"})
        names[fmt::format("blk.{}.{}.{}", layer, theirs, kind)] =
            fmt::format("model.layers.{}.{}.{}", layer, ours, kind);
    }
  }
  return names;
}

std::optional<ops::WeightType> blocks_of(GgufType type) {
  using enum ops::WeightType;
  static const std::map<GgufType, ops::WeightType> types{{GgufType::q8_0, q8_0}, {GgufType::q4_0, q4_0},
                                                         {GgufType::q5_0, q5_0}, {GgufType::q4_k, q4_k},
                                                         {GgufType::q5_k, q5_k}, {GgufType::q6_k, q6_k}};
  return types.contains(type) ? std::optional(types.at(type)) : std::nullopt;
}

void add_tensor(Checkpoint& checkpoint, const std::string& name, StoredTensor stored) {
  const auto [place, is_new] = checkpoint.tensors.try_emplace(name, stored);
  if (!is_new) fail("{}: {} and {} are the same thing twice", checkpoint.source, place->second.name, stored.name);
}

/// `all` is [experts, rows, columns].
void add_each_expert(Checkpoint& checkpoint, const std::string& pattern, const StoredTensor& all) {
  const int64_t experts = checkpoint.config.experts.count;
  if (all.shape.size() != 3 || all.shape[0] != experts)
    fail("{}: {} is not a matrix for each of {} experts", checkpoint.source, all.name, experts);
  for (int64_t expert = 0; expert < experts; ++expert) {
    add_tensor(
        checkpoint, std::string(pattern).replace(pattern.find('*'), 1, std::to_string(expert)),
        {.data = all.data[expert], .blocks = all.blocks, .shape = {all.shape[1], all.shape[2]}, .name = all.name});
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
    if (tensor.name.starts_with("rope_")) continue;  // They are part of the config.
    const auto found = names.find(tensor.name);
    if (found == names.end()) fail("{}: the tensor {:?} is not part of a supported model", file.source(), tensor.name);
    const std::string& name = found->second;
    StoredTensor stored = stored_tensor(file, tensor);
    if (family.gguf.interleaves_rope && name.find(".q_proj.") != name.npos) stored.interleaved_heads = info.query_heads;
    if (family.gguf.interleaves_rope && name.find(".k_proj.") != name.npos) stored.interleaved_heads = info.kv_heads;
    name.find('*') != name.npos ? add_each_expert(checkpoint, name, stored) : add_tensor(checkpoint, name, stored);
  }
  return checkpoint;
}

}  // namespace kvpress::detail
