#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

// A checkpoint runs as the model that it describes, or is refused by the name of what would be left out.
using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Of a tiny checkpoint with one file of weights, after changes to its config and with more tensors.
at::Tensor logits_with(const std::string& family, const json& patch, std::map<std::string, at::Tensor> more = {}) {
  const TemporaryFolder folder;
  copy_model(family, folder.path(), patch);
  if (!more.empty()) {
    more.merge(read_safetensors(tiny_model(family) / "model.safetensors").tensors);
    write_safetensors(folder / "model.safetensors", {more});
  }
  return all_logits(Model::load(folder.path(), {at::kFloat, {device()}}), random_tokens(12));
}

const json no_change = json::object();

}  // namespace

TEST_CASE("settings that would make another model are refused by name") {
  for (const auto& [field, value] : std::vector<std::pair<std::string, json>>{
           {"is_causal", false},
           {"use_bidirectional_attention", true},
           {"partial_rotary_factor", 0.5},
           {"layer_types", {"full_attention", "linear_attention", "full_attention"}},
           {"auto_map", {{"AutoModelForCausalLM", "own.OwnForCausalLM"}}}}) {
    CHECK_REFUSED(logits_with("qwen3", {{field, value}}), field);
  }
  CHECK_REFUSED(logits_with("qwen3", {{"architectures", {"Own"}}, {"auto_map", {{"AutoModel", "me/repo--own.Own"}}}}),
                "auto_map.AutoModel");
}

TEST_CASE("settings that transformers does not apply to a family change nothing") {
  for (const auto& [family, patch] : std::vector<std::pair<std::string, json>>{
           {"qwen3", {{"is_causal", true}, {"partial_rotary_factor", 1}, {"architectures", {"Misspelled"}}}},
           {"qwen3", {{"hidden_activation", "gelu_pytorch_tanh"}}},
           {"qwen2", {{"attention_bias", false}}},
           {"mistral", {{"attention_bias", true}}},
           {"phi3", {{"auto_map", {{"AutoConfig", "own.Config"}, {"AutoModelForCausalLM", "own.Phi3ForCausalLM"}}}}}}) {
    CAPTURE(family, patch);
    CHECK(logits_with(family, patch).equal(logits_with(family, no_change)));
  }
}

TEST_CASE("Phi-3's yarn and su are LongRoPE") {
  const TemporaryFolder folder;
  copy_model("phi3", folder.path(), {{"rope_scaling", {{"type", GENERATE("yarn", "su")}}}});
  const Model model = Model::load(folder.path(), {at::kFloat, {device()}});
  CHECK(model.info()->long_rope.has_value());
  CHECK(model.info()->fingerprint() == tiny("phi3").model().info()->fingerprint());
  CHECK(all_logits(model, random_tokens(12)).equal(logits_with("phi3", no_change)));
}

TEST_CASE("a tensor that the model would not use is refused by name") {
  const std::string name = GENERATE(
      "model.layers.1.self_attn.sinks", "model.layers.2.mlp.up_proj.bias", "model.layers.0.self_attn.q_proj.bias",
      "model.layers.0.self_attn.q_proj.lora_A.weight", "model.layers.0.mlp.down_proj.weight_scale", "model.norm.bias",
      "model.layers.10.eh_proj.weight", "lm_head.bias", "score.weight", "model.embed_positions.weight");
  CHECK_REFUSED(logits_with("qwen3", no_change, {{name, at::ones({4})}}), name);
  CHECK_REFUSED(logits_with("qwen3", {{"model_type", "llama"}}), "self_attn.k_norm.weight");
}

TEST_CASE("tensors beside the decoder are left alone") {
  std::map<std::string, at::Tensor> more;
  for (const char* const name :
       {"model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq", "vision_tower.patch.weight",
        "model.multi_modal_projector.linear.weight", "mtp.fc.weight"}) {
    more[name] = at::ones({4});
  }
  CHECK(logits_with("qwen3", no_change, more).equal(logits_with("qwen3", no_change)));
}

TEST_CASE("a stored bias applies where the config states it") {
  const std::string name = "model.layers.0.mlp.down_proj.bias";
  const std::filesystem::path source = source_dir() / "tests/fixtures/oracle/families/granite";
  const TemporaryFolder folder;
  Safetensors weights = read_safetensors(source / "model.safetensors");
  weights.tensors[name] = at::ones({32});
  write_safetensors(folder / "model.safetensors", weights);
  json config = read_json(source / "config.json");
  write_bytes(folder / "config.json", config.dump());
  CHECK_REFUSED(Model::load(folder.path()), name);
  config["mlp_bias"] = true;
  write_bytes(folder / "config.json", config.dump());
  const std::vector<TokenId> tokens{1, 2, 3};
  CHECK(max_difference(all_logits(Model::load(folder.path()), tokens), all_logits(Model::load(source), tokens)) > 0.01);
}
