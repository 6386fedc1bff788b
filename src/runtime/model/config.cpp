#include "model/config.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "formats/special_tokens.hpp"
#include "model/rope_config.hpp"
#include "model/unsupported.hpp"
#include "ops/type_names.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t max_size = 1 << 22;
constexpr int64_t max_count = 4096;

void read_shape(const Field& config, ModelConfig& result) {
  ModelInfo& info = result.info;
  result.vocab_size = config["vocab_size"].integer(1, max_size);
  result.intermediate_size =
      config[result.shared_mlp ? "shared_intermediate_size" : "intermediate_size"].integer(1, max_size);
  info.hidden_size = config["hidden_size"].integer(1, max_size);
  info.query_heads = config["num_attention_heads"].integer(1, max_count);
  info.kv_heads = config["num_key_value_heads"].otherwise(config["num_attention_heads"]).integer(1, max_count);
  if (info.query_heads % info.kv_heads != 0) config["num_key_value_heads"].refuse("must divide num_attention_heads");
  info.head_dim = config["head_dim"] ? config["head_dim"].integer(2, max_count) : info.hidden_size / info.query_heads;
  info.max_positions = config["max_position_embeddings"].integer(1, 1 << 30);
}

bool has_rope(const Field& config, const Family& family, int64_t layer) {
  if (!family.has_ropeless_layers) return true;
  const Field flags = config["no_rope_layers"];
  if (!flags) return (layer + 1) % config["no_rope_layer_interval"].integer(1) != 0;
  if (!flags.is_list() || std::ssize(flags.json()) <= layer) flags.refuse("must have a number for each layer");
  return flags.json()[layer] != 0 && flags.json()[layer] != false;
}

bool is_sliding(const Field& config, const Family& family, const std::vector<Field>& types, int64_t layer) {
  const SlidingLayers rule = family.sliding_layers;
  if (rule == SlidingLayers::none || !config["sliding_window"]) return false;
  const bool needs_flag = rule != SlidingLayers::all && rule != SlidingLayers::by_pattern;
  if (needs_flag && !config["use_sliding_window"].flag_or(false)) return false;
  if (!types.empty()) return types[layer].text() == "sliding_attention";
  if (rule == SlidingLayers::upper_if_enabled) return layer >= config["max_window_layers"].integer(0);
  if (rule == SlidingLayers::ropeless_if_enabled) return !has_rope(config, family, layer);
  if (rule == SlidingLayers::by_pattern) return (layer + 1) % config["sliding_window_pattern"].integer(1) != 0;
  return true;
}

Field rope_parameters(const Field& config) {
  const Field parameters = config["rope_scaling"].otherwise(config["rope_parameters"]);
  return parameters["full_attention"].otherwise(parameters);
}

void read_layers(const Field& config, const Family& family, ModelInfo& info) {
  const auto rope_from = [&](const Field& own, const Field& theta) {
    return read_rope(config, own, family, theta.positive(), info.head_dim, info.max_positions);
  };
  const RopeConfig full = rope_from(rope_parameters(config), config["rope_theta"]);
  const Field local_theta = family.local_rope == LocalRope::own_base
                                ? config["rope_local_base_freq"]
                                : rope_parameters(config)["rope_theta"].otherwise(config["rope_theta"]);
  const Rope sliding = family.local_rope == LocalRope::shared
                           ? full.rope
                           : rope_from(config["rope_parameters"]["sliding_attention"], local_theta).rope;
  const Rope still(at::zeros_like(full.rope.frequencies()));
  if (full.long_rope && family.has_ropeless_layers) config["no_rope_layers"].refuse("cannot go with LongRoPE");
  info.long_rope = full.long_rope;
  info.max_positions = std::max(info.max_positions, full.reach);

  const int64_t count = config["num_hidden_layers"].integer(1, max_count);
  const std::vector<Field> types = config["layer_types"] ? config["layer_types"].items() : std::vector<Field>();
  if (config["layer_types"] && std::ssize(types) != count) config["layer_types"].refuse("must name each layer");
  for (int64_t layer = 0; layer < count; ++layer) {
    const int64_t window = is_sliding(config, family, types, layer) ? config["sliding_window"].integer(1) : 0;
    const Rope& turning = window > 0 ? sliding : full.rope;
    info.layers.push_back(
        {has_rope(config, family, layer) ? turning : still, window < info.max_positions ? window : 0});
  }
}

Experts read_experts(const Field& config, int64_t layers) {
  // transformers 5 writes the first name.
  Experts experts{.count = config["num_local_experts"].otherwise(config["num_experts"]).integer(0, max_count)};
  if (experts.count == 0) return experts;
  experts.used = config["num_experts_per_tok"].integer(1, experts.count);
  experts.intermediate_size = config["moe_intermediate_size"].integer(1, max_size);
  experts.normalized = config["norm_topk_prob"].flag_or(false);
  for (int64_t layer = 0; layer < layers; ++layer)
    experts.by_layer.push_back((layer + 1) % config["decoder_sparse_step"].integer(1) == 0);
  if (config["mlp_only_layers"]) {
    for (const Field& layer : config["mlp_only_layers"].items()) experts.by_layer[layer.integer(0, layers - 1)] = false;
  }
  return experts;
}

Biases read_biases(const Field& config, BiasRule rule) {
  if (rule == BiasRule::none) return {};
  if (rule == BiasRule::query_key_value) return {.query_key_value = true};
  const bool of_attention = config["attention_bias"].flag_or(false);
  return {.query_key_value = of_attention,
          .attention_output = of_attention,
          .mlp = rule == BiasRule::all_if_stated && config["mlp_bias"].flag_or(false)};
}

void read_scales(const Field& config, const Family& family, ModelConfig& result) {
  if (family.stated_attention_scale)
    result.info.attention_scale = 1 / std::sqrt(config["query_pre_attn_scalar"].positive());
  if (family.has_multipliers) {
    result.info.attention_scale = config["attention_multiplier"].positive_or(1);
    result.embedding_multiplier = config["embedding_multiplier"].positive_or(1);
    result.residual_multiplier = config["residual_multiplier"].positive_or(1);
    result.logit_divisor = config["logits_scaling"].positive_or(1);
  }
  const Field rope = rope_parameters(config);
  if (family.grows_queries && rope["llama_4_scaling_beta"])
    result.query_growth = {rope["llama_4_scaling_beta"].number(), rope["original_max_position_embeddings"].integer(1)};
}

std::vector<TokenId> read_stop_tokens(const std::filesystem::path& folder, const Field& from_config) {
  const std::filesystem::path file = folder / "generation_config.json";
  const Json document = read_optional(file);
  const Field field = Field(document, file)["eos_token_id"].otherwise(from_config);
  std::vector<TokenId> tokens;
  if (field) {
    for (const Field& id : field.is_list() ? field.items() : std::vector{field})
      tokens.push_back(static_cast<TokenId>(id.integer(-1)));
  }
  // Fine-tuning often changes the tokenizer's end token, and leaves the base model's in the configs.
  const std::optional<TokenId> own = read_end_token(folder);
  if (own && std::ranges::count(tokens, *own) == 0) tokens.push_back(*own);
  return tokens;
}

/// Mistral 3 is a vision tower with one of several text models.
bool is_wrapper(const Field& whole) { return whole["model_type"].text() == "mistral3"; }

const Family& family_in(const Field& whole) {
  return family_of((is_wrapper(whole) ? whole["text_config"] : whole)["model_type"]);
}

/// In other families transformers turns all channels whatever the config says, so it is unclear what was trained.
void refuse_partial_rope(const Field& config) {
  for (const Field& place : {config, rope_parameters(config)}) {
    const Field share = place["partial_rotary_factor"];
    if (share.positive_or(1) != 1) share.refuse("is not supported for this architecture");
  }
}

/// By value and not by the file's text, so that both spellings of a config, and any machine, agree.
uint64_t digest_settings(const ModelConfig& config) {
  std::string text = fmt::format("{:.4g} {:.4g} {}", config.norm_epsilon, config.info.scale_of(0),
                                 static_cast<int>(config.activation));
  const auto add = [&](const Rope& rope, int64_t length) {
    const auto logarithms = rope.frequencies().to(at::kDouble).log().sum().item<double>();
    text += fmt::format(" {} {:.2f} {:.4g}", length, logarithms, rope.attention_factor());
  };
  for (const LayerInfo& layer : config.info.layers) add(layer.rope, layer.sliding_window);
  if (config.info.long_rope) add(config.info.long_rope->rope, config.info.long_rope->after);
  // Only where they apply, as saved caches hold the digests of models without them.
  for (const double scale : {config.embedding_multiplier, config.residual_multiplier, config.logit_divisor}) {
    if (scale != 1) text += fmt::format(" x{:.4g}", scale);
  }
  if (config.experts.count > 0) text += fmt::format(" experts {} {}", config.experts.used, config.experts.normalized);
  if (const auto& growth = config.query_growth) text += fmt::format(" growth {:.4g} {}", growth->beta, growth->length);
  return digest(0, text);
}

}  // namespace

ModelConfig read_config(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "config.json";
  const Json document = read_json(file);
  ModelConfig config = parse_config(document, file);
  const Field whole(document, file);
  const Field of_text = whole["text_config"].is_object() ? whole["text_config"] : whole;
  const Family& family = family_in(whole);
  refuse_own_code(whole, family);
  if (!family.has_partial_rope) refuse_partial_rope(of_text);
  config.stop_tokens = read_stop_tokens(folder, whole["eos_token_id"].otherwise(of_text["eos_token_id"]));
  return config;
}

ModelConfig parse_config(const Json& document, const std::string& source) {
  const Field whole(document, source);
  const Family& family = family_in(whole);
  Json merged = config_defaults(family);
  merged.update(whole["text_config"].is_object() ? whole["text_config"].json() : document);
  const Field config(merged, source);
  refuse_unsupported_settings(whole, config, family);

  ModelConfig result{family.architecture};
  read_shape(config, result);
  read_layers(config, family, result.info);
  result.biases = read_biases(config, family.biases);
  result.tied_embeddings =
      config["tie_word_embeddings"].flag_or(false) || (is_wrapper(whole) && whole["tie_word_embeddings"].flag_or(true));
  result.norm_epsilon = config["rms_norm_eps"].positive();
  read_scales(config, family, result);
  if (family.has_experts) result.experts = read_experts(config, std::ssize(result.info.layers));

  const Field activation = config[family.defaults.contains("hidden_activation") ? "hidden_activation" : "hidden_act"];
  if (activation.text() == "gelu_pytorch_tanh" || activation.text() == "gelu_new") {
    result.activation = ops::Activation::gelu_tanh;
  } else if (activation.text() != "silu" && activation.text() != "swish") {
    activation.refuse(fmt::format("is {:?}, which is not supported", activation.text()));
  }
  result.dtype = float_type_named(whole["dtype"].otherwise(whole["torch_dtype"]).text_or(""));
  result.digest = digest_settings(result);
  return result;
}

}  // namespace kvpress::detail
