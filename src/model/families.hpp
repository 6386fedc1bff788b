#pragma once

#include <optional>

#include "core/json.hpp"

namespace kvpress::detail {

/// Where a family's decoder departs from Llama's.
struct Architecture {
  bool fused_projections = false;      ///< The checkpoint has qkv_proj and gate_up_proj.
  bool head_norms = false;             ///< Queries and keys are normalised.
  bool output_norms = false;           ///< The outputs of attention and of the MLP are normalised too.
  bool norm_weights_less_one = false;  ///< The checkpoint stores each norm's weights less 1.
  bool scaled_embeddings = false;      ///< They are multiplied by the root of the hidden size.
};

/// Which layers attend within `sliding_window`, unless `layer_types` names them.
enum class SlidingLayers {
  none,  ///< Whatever the config says
  all,
  upper_if_enabled,  ///< With `use_sliding_window`, those from `max_window_layers` on
  by_pattern,        ///< All but every `sliding_window_pattern`th
};

/// The checkpoints that share a `model_type`. Supporting another is one more entry in families.cpp.
struct Family {
  std::string_view name;
  std::optional<std::string_view> alias;
  Architecture architecture;
  SlidingLayers sliding_layers = SlidingLayers::none;
  bool local_rope = false;              ///< Sliding layers have a RoPE of their own.
  bool stated_attention_scale = false;  ///< `query_pre_attn_scalar` stands in for the head's size.
  Json defaults;                        ///< For what its config files leave out
};

/// Throws, naming the supported ones, if there is none.
const Family& family_of(const Field& model_type);

/// The defaults of all families, with this one's on top.
Json config_defaults(const Family& family);

}  // namespace kvpress::detail
