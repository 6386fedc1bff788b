#include "model/families.hpp"

#include <fmt/ranges.h>

namespace kvpress::detail {
namespace {

const std::vector<Family>& supported_families() {
  static const std::vector<Family> families{
      {.name = "llama",
       .gguf = {"llama", /*interleaves_rope=*/true},
       .biases = BiasRule::all_if_stated,
       .defaults = {{"max_position_embeddings", 2048}}},
      {.name = "qwen2",
       .gguf = {"qwen2"},
       .biases = BiasRule::query_key_value,
       .sliding_layers = SlidingLayers::upper_if_enabled,
       .defaults = {{"sliding_window", 4096}, {"max_window_layers", 28}}},
      {.name = "qwen3",
       .gguf = {"qwen3"},
       .architecture = {.head_norms = HeadNorms::each_head},
       .biases = BiasRule::attention_if_stated,
       .sliding_layers = SlidingLayers::upper_if_enabled,
       .defaults = {{"sliding_window", 4096}, {"max_window_layers", 28}, {"head_dim", 128}}},
      {.name = "qwen3_moe",
       .gguf = {"qwen3moe"},
       .architecture = {.head_norms = HeadNorms::each_head},
       .biases = BiasRule::attention_if_stated,
       .sliding_layers = SlidingLayers::all_if_enabled,
       .has_experts = true,
       .defaults = {{"sliding_window", 4096},
                    {"num_key_value_heads", 4},
                    {"num_experts", 128},
                    {"num_experts_per_tok", 8},
                    {"moe_intermediate_size", 768},
                    {"decoder_sparse_step", 1}}},
      {.name = "mistral",
       .alias = "ministral",
       .sliding_layers = SlidingLayers::all,
       .defaults = {{"sliding_window", 4096}, {"max_position_embeddings", 131072}, {"num_key_value_heads", 8}}},
      {.name = "ministral3",
       .gguf = {"mistral3", /*interleaves_rope=*/true},
       .sliding_layers = SlidingLayers::all,
       .grows_queries = true,
       .defaults = {{"head_dim", 128},
                    {"num_key_value_heads", 8},
                    {"max_position_embeddings", 262144},
                    {"rms_norm_eps", 1e-5},
                    {"rope_parameters",
                     {{"rope_type", "yarn"},
                      {"rope_theta", 1e6},
                      {"factor", 16},
                      {"original_max_position_embeddings", 16384},
                      {"mscale", 1},
                      {"mscale_all_dim", 1},
                      {"llama_4_scaling_beta", 0.1}}}}},
      {.name = "smollm3",
       .gguf = {"smollm3", /*interleaves_rope=*/true},
       .biases = BiasRule::all_if_stated,
       .sliding_layers = SlidingLayers::ropeless_if_enabled,
       .has_ropeless_layers = true,
       .defaults = {{"num_key_value_heads", 4},
                    {"rope_theta", 2e6},
                    {"no_rope_layer_interval", 4},
                    {"tie_word_embeddings", true}}},
      {.name = "granite",
       .gguf = {"granite", /*interleaves_rope=*/true},
       .biases = BiasRule::all_if_stated,
       .has_multipliers = true,
       .defaults = {{"max_position_embeddings", 2048}}},
      {.name = "granitemoehybrid",
       .architecture = {.shared_mlp = true},
       .biases = BiasRule::attention_if_stated,
       .has_multipliers = true,
       .may_be_hybrid = true,
       .defaults = {{"max_position_embeddings", 2048}, {"shared_intermediate_size", 1024}, {"num_local_experts", 8}}},
      {.name = "olmo3",
       .gguf = {"olmo2"},
       .architecture = {.head_norms = HeadNorms::all_together, .input_norms = false, .output_norms = true},
       .biases = BiasRule::attention_if_stated,
       .sliding_layers = SlidingLayers::by_pattern,
       .local_rope = LocalRope::unscaled,
       .defaults = {{"sliding_window", 4096},
                    {"sliding_window_pattern", 4},
                    {"rope_theta", 5e5},
                    {"rms_norm_eps", 1e-5},
                    {"max_position_embeddings", 2048}}},
      {.name = "phi3",
       .gguf = {"phi3"},
       .architecture = {.fused_projections = true},
       .sliding_layers = SlidingLayers::all,
       .has_partial_rope = true,
       .yarn_means_longrope = true,
       .defaults = {{"rms_norm_eps", 1e-5},
                    {"max_position_embeddings", 4096},
                    {"original_max_position_embeddings", 4096}}},
      {.name = "gemma3",
       .alias = "gemma3_text",
       .gguf = {"gemma3"},
       .architecture = {.head_norms = HeadNorms::each_head,
                        .output_norms = true,
                        .norm_weights_less_one = true,
                        .scaled_embeddings = true},
       .biases = BiasRule::attention_if_stated,
       .sliding_layers = SlidingLayers::by_pattern,
       .local_rope = LocalRope::own_base,
       .stated_attention_scale = true,
       .defaults = {{"vocab_size", 262208},
                    {"num_attention_heads", 8},
                    {"num_key_value_heads", 4},
                    {"head_dim", 256},
                    {"query_pre_attn_scalar", 256},
                    {"sliding_window", 4096},
                    {"sliding_window_pattern", 6},
                    {"rope_theta", 1e6},
                    {"rope_local_base_freq", 1e4},
                    {"max_position_embeddings", 131072},
                    {"hidden_activation", "gelu_pytorch_tanh"},
                    {"tie_word_embeddings", true}}}};
  return families;
}

[[noreturn]] void refuse_architecture(const Field& name, const std::vector<std::string_view>& supported) {
  name.refuse(fmt::format("is {:?}, an unsupported architecture; supported are {} and {}", name.text(),
                          fmt::join(supported.begin(), supported.end() - 1, ", "), supported.back()));
}

}  // namespace

const Family& family_of(const Field& model_type) {
  const std::string_view wanted = model_type.text();
  std::vector<std::string_view> names;
  for (const Family& family : supported_families()) {
    if (family.name == wanted || family.alias == wanted) return family;
    names.push_back(family.name);
  }
  refuse_architecture(model_type, names);
}

const Family& family_of_gguf(const Field& architecture) {
  std::vector<std::string_view> names;
  for (const Family& family : supported_families()) {
    if (family.gguf.architecture.empty()) continue;
    if (family.gguf.architecture == architecture.text()) return family;
    names.push_back(family.gguf.architecture);
  }
  refuse_architecture(architecture, names);
}

Json config_defaults(const Family& family) {
  Json defaults{
      {"rms_norm_eps", 1e-6}, {"rope_theta", 1e4}, {"max_position_embeddings", 32768}, {"hidden_act", "silu"}};
  defaults.update(family.defaults);
  return defaults;
}

}  // namespace kvpress::detail
