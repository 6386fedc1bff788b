#include "model/families.hpp"

#include <fmt/ranges.h>

namespace kvpress::detail {
namespace {

const std::vector<Family>& supported_families() {
  static const std::vector<Family> families{
      {.name = "llama", .defaults = {{"max_position_embeddings", 2048}}},
      {.name = "qwen2",
       .sliding_layers = SlidingLayers::upper_if_enabled,
       .defaults = {{"sliding_window", 4096}, {"max_window_layers", 28}, {"attention_bias", true}}},
      {.name = "qwen3",
       .architecture = {.head_norms = true},
       .sliding_layers = SlidingLayers::upper_if_enabled,
       .defaults = {{"sliding_window", 4096}, {"max_window_layers", 28}, {"head_dim", 128}}},
      {.name = "mistral",
       .sliding_layers = SlidingLayers::all,
       .defaults = {{"sliding_window", 4096}, {"max_position_embeddings", 131072}, {"num_key_value_heads", 8}}},
      {.name = "phi3",
       .architecture = {.fused_projections = true},
       .sliding_layers = SlidingLayers::all,
       .defaults = {{"rms_norm_eps", 1e-5}, {"max_position_embeddings", 4096}}},
      {.name = "gemma3",
       .alias = "gemma3_text",
       .architecture =
           {.head_norms = true, .output_norms = true, .norm_weights_less_one = true, .scaled_embeddings = true},
       .sliding_layers = SlidingLayers::by_pattern,
       .local_rope = true,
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

}  // namespace

const Family& family_of(const Field& model_type) {
  const std::string_view wanted = model_type.text();
  std::vector<std::string_view> names;
  for (const Family& family : supported_families()) {
    if (family.name == wanted || family.alias == wanted) return family;
    names.push_back(family.name);
  }
  model_type.refuse(fmt::format("is {:?}, an unsupported architecture; supported are {} and {}", wanted,
                                fmt::join(names.begin(), names.end() - 1, ", "), names.back()));
}

Json config_defaults(const Family& family) {
  Json defaults{
      {"rms_norm_eps", 1e-6}, {"rope_theta", 1e4}, {"max_position_embeddings", 32768}, {"hidden_act", "silu"}};
  defaults.update(family.defaults);
  return defaults;
}

}  // namespace kvpress::detail
