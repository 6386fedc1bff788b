#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "formats/gguf_tokens.hpp"
#include "model/gguf_checkpoint.hpp"

namespace kvpress::detail {
namespace {

/// Writes a GGUF file's metadata as a config.json would have it, so that one reader checks both.
class ConfigWriter {
 public:
  ConfigWriter(const Gguf& file, const Family& family) : file_(file), family_(family) {}

  Json document() const {
    Json config{{"model_type", family_.name},
                {"vocab_size", vocabulary_size()},
                {"hidden_size", count("embedding_length")},
                {"num_hidden_layers", count("block_count")},
                {"num_attention_heads", count("attention.head_count")},
                {"num_key_value_heads",
                 count(own("attention.head_count_kv") ? "attention.head_count_kv" : "attention.head_count")},
                {"head_dim", head_dim()},
                {"max_position_embeddings", count("context_length")},
                {"rms_norm_eps", own("attention.layer_norm_rms_epsilon").positive()},
                {"tie_word_embeddings", find("output.weight") == nullptr},
                {"original_max_position_embeddings", nullptr}};  // rope() has it, and no default may overrule that.
    if (!own("attention.causal").flag_or(true))
      own("attention.causal").refuse("is false, but only causal models are supported");
    add_mlp(config);
    add_window(config);
    add_scales(config);
    config["rope_scaling"] = rope();
    config["rope_theta"] = own("rope.freq_base").positive_or(1e4);
    if (own("rope.freq_base_swa")) config["rope_local_base_freq"] = own("rope.freq_base_swa").positive();
    return config;
  }

 private:
  Field own(std::string_view key) const { return file_[fmt::format("{}.{}", family_.gguf.architecture, key)]; }

  /// Some files state a size once for each layer.
  int64_t count(std::string_view key) const {
    const Field field = own(key);
    if (!field.is_list()) return field.integer(1);
    const Json& each = field.json();
    if (each.empty() || std::count(each.begin(), each.end(), each[0]) != std::ssize(each))
      field.refuse("differs between layers, which is not supported");
    return Field(each[0], fmt::format("{}, {}", file_.source(), key)).integer(1);
  }

  const GgufTensor* find(std::string_view name) const {
    const auto found = std::ranges::find(file_.tensors(), name, &GgufTensor::name);
    return found == file_.tensors().end() ? nullptr : &*found;
  }

  int64_t vocabulary_size() const {
    const GgufTensor* const embedding = find("token_embd.weight");
    if (embedding == nullptr) fail("{}: the checkpoint lacks the tensor token_embd.weight", file_.source());
    return embedding->shape.front();
  }

  int64_t head_dim() const {
    return own("attention.key_length") ? count("attention.key_length")
                                       : count("embedding_length") / count("attention.head_count");
  }

  void add_mlp(Json& config) const {
    const bool has_experts = own("expert_count") && own("expert_count").integer(0) > 0;
    if (has_experts && !family_.has_experts) own("expert_count").refuse("is not supported for this architecture");
    config["intermediate_size"] = count("feed_forward_length");
    if (!family_.has_experts) return;
    config.update({{"num_experts", count("expert_count")},
                   {"num_experts_per_tok", count("expert_used_count")},
                   {"moe_intermediate_size", count("expert_feed_forward_length")},
                   {"norm_topk_prob", true}});
  }

  void add_window(Json& config) const {
    const Field window = own("attention.sliding_window");
    config["sliding_window"] = window && window.integer(0) > 0 ? Json(window.integer(0)) : Json();
    const Field pattern = own("attention.sliding_window_pattern");
    if (pattern && !pattern.is_list()) config["sliding_window_pattern"] = pattern.integer(1);
    if (!pattern.is_list()) return;
    if (std::ssize(pattern.json()) != count("block_count")) pattern.refuse("must have an item for each layer");
    for (const Json& slides : pattern.json())
      config["layer_types"].push_back(slides == false || slides == 0 ? "full_attention" : "sliding_attention");
  }

  void add_scales(Json& config) const {
    for (const auto& [ours, theirs] : {std::pair("embedding_multiplier", "embedding_scale"),
                                       {"residual_multiplier", "residual_scale"},
                                       {"attention_multiplier", "attention.scale"},
                                       {"logits_scaling", "logit_scale"},
                                       {"final_logit_softcapping", "final_logit_softcapping"}}) {
      if (own(theirs) && own(theirs).number() != 0) config[ours] = own(theirs).positive();
    }
    if (family_.has_multipliers && !own("rope.scaling.finetuned").flag_or(true))
      own("rope.scaling.finetuned").refuse("is false, for a model without RoPE, which is not supported");
    // The files leave this out. Gemma 3's largest model, alone, does not scale by its heads' size.
    constexpr int64_t layers_of_gemma3_27b = 62;
    config["query_pre_attn_scalar"] = count("block_count") == layers_of_gemma3_27b
                                          ? count("embedding_length") / count("attention.head_count")
                                          : head_dim();
  }

  /// Null if there is no such tensor.
  Json factors(std::string_view name) const {
    const GgufTensor* const tensor = find(name);
    if (tensor == nullptr) return nullptr;
    if (tensor->type != GgufType::f32 || tensor->shape.size() != 1 || tensor->shape[0] > head_dim())
      fail("{}: {} must be a float32 number for each of RoPE's frequencies", file_.source(), name);
    const at::Tensor values = stored_tensor(file_, *tensor).data;
    return std::span(values.const_data_ptr<float>(), values.numel());
  }

  Json rope() const {
    const Field type = own("rope.scaling.type");
    const Field factor = own("rope.scaling.factor").otherwise(own("rope.scale_linear"));
    Json parameters{{"rope_type", type.text_or(factor ? "linear" : "none")},
                    {"frequency_divisors", factors("rope_freqs.weight")}};
    if (parameters["rope_type"] == "none") parameters["rope_type"] = "default";
    if (factor) parameters["factor"] = factor.positive();
    if (own("rope.dimension_count")) {
      // Half a channel more, as the product with the head's size is rounded down.
      const double share = (static_cast<double>(count("rope.dimension_count")) + 0.5) / static_cast<double>(head_dim());
      parameters["partial_rotary_factor"] = std::min(share, 1.0);
    }
    // Not yarn_attn_factor: the converter also fills it from a key that models ignore, and so llama.cpp ignores it.
    for (const auto& [ours, theirs] :
         {std::pair("original_max_position_embeddings", "rope.scaling.original_context_length"),
          {"beta_fast", "rope.scaling.yarn_beta_fast"},
          {"beta_slow", "rope.scaling.yarn_beta_slow"},
          {"truncate", "rope.scaling.yarn_truncate"},
          {"mscale_all_dim", "rope.scaling.yarn_log_multiplier"},
          {"llama_4_scaling_beta", "attention.temperature_scale"}}) {
      if (own(theirs)) parameters[ours] = own(theirs).json();
    }
    parameters["mscale"] = 1;
    const Field magnitude = own("rope.scaling.attn_factor");
    if (find("rope_factors_long.weight") == nullptr && find("rope_factors_short.weight") == nullptr) {
      if (magnitude.positive_or(1) != 1) magnitude.refuse("is supported only with LongRoPE");
      return parameters;
    }
    parameters.update({{"rope_type", "longrope"},
                       {"long_factor", factors("rope_factors_long.weight")},
                       {"short_factor", factors("rope_factors_short.weight")},
                       {"attention_factor", magnitude.positive_or(1)}});
    return parameters;
  }

  const Gguf& file_;
  const Family& family_;
};

}  // namespace

ModelConfig read_gguf_config(const Gguf& file, const Family& family) {
  ModelConfig config = parse_config(ConfigWriter(file, family).document(), file.source());
  config.norm_weights_less_one = false;
  config.stop_tokens = GgufTokens(file).ends();
  config.biases = {.query_key_value = true, .attention_output = true, .mlp = true, .head = true, .are_stated = false};
  return config;
}

}  // namespace kvpress::detail
