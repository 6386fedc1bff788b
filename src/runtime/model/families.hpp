#pragma once

#include <optional>

#include "core/json.hpp"

namespace kvpress::detail {

/// What the norms of queries and of keys cover.
enum class HeadNorms { none, each_head, all_together };

/// Where a family's decoder departs from Llama's.
struct Architecture {
  bool fused_projections = false;  ///< The checkpoint has qkv_proj and gate_up_proj.
  bool shared_mlp = false;         ///< It has the MLP as shared_mlp, with the gate and the up projection in one matrix.
  HeadNorms head_norms = HeadNorms::none;
  bool input_norms = true;             ///< The inputs of attention and of the MLP are normalised.
  bool output_norms = false;           ///< Their outputs are.
  bool norm_weights_less_one = false;  ///< The checkpoint stores each norm's weights less 1.
  bool scaled_embeddings = false;      ///< They are multiplied by the root of the hidden size.
};

/// Which layers attend within `sliding_window`, unless `layer_types` names them.
enum class SlidingLayers {
  none,  ///< Whatever the config says
  all,
  upper_if_enabled,  ///< With `use_sliding_window`, those from `max_window_layers` on
  all_if_enabled,
  ropeless_if_enabled,
  by_pattern,  ///< All but every `sliding_window_pattern`th
};

/// The RoPE of sliding layers.
enum class LocalRope {
  shared,
  unscaled,  ///< With the others' base
  own_base,  ///< Unscaled, with `rope_local_base_freq`
};

/// Which linear maps have a bias.
enum class BiasRule {
  none,
  query_key_value,      ///< Whatever the config says
  attention_if_stated,  ///< All four, with `attention_bias`
  all_if_stated,        ///< And the MLP's, with `mlp_bias`
};

/// How llama.cpp writes a family.
struct GgufForm {
  std::string_view architecture;  ///< Empty if its files are read as another family's
  bool interleaves_rope = false;  ///< See StoredTensor::interleaved_heads.
};

/// The checkpoints that share a `model_type`. Supporting another is one more entry in families.cpp.
struct Family {
  std::string_view name;
  std::optional<std::string_view> alias;
  GgufForm gguf;
  Architecture architecture;
  BiasRule biases = BiasRule::none;
  SlidingLayers sliding_layers = SlidingLayers::none;
  LocalRope local_rope = LocalRope::shared;
  bool has_ropeless_layers = false;  ///< Those with a 0 in `no_rope_layers`
  bool has_multipliers = false;      ///< On the embeddings, the attention logits, the residuals and the logits
  bool has_experts = false;
  bool may_be_hybrid = false;  ///< Its config can ask for Mamba layers, shared experts or no RoPE, which are refused.
  bool has_partial_rope = false;  ///< By `partial_rotary_factor`
  bool yarn_means_longrope = false;
  bool grows_queries = false;           ///< By `llama_4_scaling_beta`
  bool stated_attention_scale = false;  ///< `query_pre_attn_scalar` stands in for the head's size.
  Json defaults;                        ///< For what its config files leave out
};

/// Throws, naming the supported ones, if there is none.
const Family& family_of(const Field& model_type);
const Family& family_of_gguf(const Field& architecture);

/// The defaults of all families, with this one's on top.
Json config_defaults(const Family& family);

}  // namespace kvpress::detail
