#pragma once

#include <map>

#include "model/config.hpp"
#include "ops/weight_type.hpp"

namespace kvpress::detail {

struct StoredTensor {
  at::Tensor data;  ///< If quantized, uint8 with each row's blocks as its last dimension
  std::optional<ops::WeightType> blocks;
  std::vector<int64_t> shape;
  std::string name;  ///< In its file
  /// If not 0, its rows are this many heads, in each of which the channels that RoPE turns together are neighbours.
  int64_t interleaved_heads = 0;
};

/// A model's files, mapped and described in one way for all formats.
struct Checkpoint {
  ModelConfig config;
  /// Named as in a text-only model of transformers: "model.layers.0…".
  std::map<std::string, StoredTensor> tensors;
  std::string source;
  std::string config_source = "config.json";
  at::ScalarType dtype = at::kBFloat16;  ///< Of the model, unless its user asks for another

  bool is_quantized() const;
};

constexpr const char* embedding_name = "model.embed_tokens.weight";
constexpr const char* head_name = "lm_head.weight";

/// `path` is a folder of safetensors files, sharded or not, or a GGUF file.
Checkpoint open_checkpoint(const std::filesystem::path& path);

/// Continues a digest with all of its tensors.
uint64_t digest_tensors(uint64_t state, const Checkpoint& checkpoint);

}  // namespace kvpress::detail
