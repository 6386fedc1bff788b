#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

const std::vector<std::string> small_checkpoints{"qwen3_moe", "qwen3_moe-sparse", "smollm3",    "granite",
                                                 "olmo3",     "ministral",        "ministral3", "granitemoehybrid"};

std::filesystem::path family_path(const std::string& name) {
  return source_dir() / "tests/fixtures/oracle/families" / name;
}

at::Tensor recorded_for_family(const std::string& name) {
  return read_safetensors(family_path("logits.safetensors")).tensors.at(name);
}

std::vector<TokenId> family_tokens() { return token_list(recorded_for_family("tokens")); }

Model load_family(const std::filesystem::path& path) { return Model::load(path, {at::kFloat, {device()}}); }

/// A checkpoint with changes to its config and its tensors.
Model load_changed(const std::string& name, const std::function<void(json&, Safetensors&)>& change) {
  json config = read_json(family_path(name) / "config.json");
  Safetensors weights = read_safetensors(family_path(name) / "model.safetensors");
  change(config, weights);
  const TemporaryFolder folder;
  write_bytes(folder / "config.json", config.dump());
  write_safetensors(folder / "model.safetensors", weights);
  return load_family(folder.path());
}

}  // namespace

TEST_CASE("each family gives transformers' logits, at once and token by token", "[gpu-routes]") {
  const std::string name = GENERATE(from_range(small_checkpoints));
  CAPTURE(name);
  const Model model = load_family(family_path(name));
  const std::vector<TokenId> tokens = family_tokens();
  CHECK(max_difference(all_logits(model, tokens), recorded_for_family(name)) < 1e-3);

  constexpr int64_t context = 10;
  Session session(model.info());
  model.prefill(session, std::span(tokens).first(context));
  std::vector<at::Tensor> rows;
  for (const TokenId& token : std::span(tokens).subspan(context))
    rows.push_back(model.forward(session, {&token, 1}, Phase::generated));
  CHECK(max_difference(at::cat(rows), recorded_for_family(name).slice(0, context)) < 1e-3);
  CHECK(session.warnings().empty());
}

TEST_CASE("each family's GGUF file, from llama.cpp's converter, gives transformers' and llama.cpp's logits") {
  const std::string name = GENERATE("llama", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3_text", "smollm3", "granite",
                                    "olmo3", "ministral3", "granitemoehybrid");
  CAPTURE(name);
  const at::Tensor logits = all_logits(load_family(family_path(name + ".gguf")), family_tokens());
  CHECK(max_difference(logits, recorded_for_family(name)) < 1e-3);
  CHECK(relative_error(logits, recorded_for_family(name + ".gguf")) < 2e-3);
}

TEST_CASE("every press that needs no assets runs on each family") {
  for (const std::string& name : small_checkpoints) {
    const Model model = load_family(family_path(name));
    for (const std::string& spec : specs_without_assets()) {
      if (spec.starts_with("per_layer")) continue;  // It has ratios for three layers.
      CAPTURE(name, spec);
      Session session(model.info(), active_press(spec));
      std::vector<TokenId> context = random_tokens(90);
      for (TokenId& token : context) token %= static_cast<TokenId>(model.vocab_size());
      model.prefill(session, context);
      const GenerateOptions options{.max_new_tokens = 3, .ignore_stop_tokens = true};
      CHECK(generate(model, {session.fork(), {5, 6}, options}).tokens.size() == 3);
    }
  }
}

TEST_CASE("Ministral 3 loads from inside its multimodal checkpoint") {
  const Model model = load_changed("ministral3", [](json& config, Safetensors& weights) {
    config = {{"model_type", "mistral3"}, {"text_config", config}, {"vision_config", {{"model_type", "pixtral"}}}};
    Safetensors renamed{{{"vision_tower.ln_pre.weight", at::ones({8})}}};
    for (const auto& [name, tensor] : weights.tensors) renamed.tensors["language_model." + name] = tensor;
    weights = renamed;
  });
  CHECK(max_difference(all_logits(model, family_tokens()), recorded_for_family("ministral3")) < 1e-3);
}

TEST_CASE("Granite 4 loads only with attention in every layer, RoPE and no experts") {
  const auto patched = [](const json& patch) {
    return load_changed("granitemoehybrid", [&](json& config, Safetensors& /*weights*/) { config.merge_patch(patch); });
  };
  const Model respelled =
      patched({{"layer_types", std::vector<std::string>(4, "full_attention")}, {"intermediate_size", 7}});
  CHECK(max_difference(all_logits(respelled, family_tokens()), recorded_for_family("granitemoehybrid")) < 1e-3);
  CHECK_REFUSED(patched({{"layer_types", {"attention", "mamba", "attention", "attention"}}}), "layer_types[1]");
  for (const auto& [field, value] : std::vector<std::pair<std::string, json>>{{"layer_types", nullptr},
                                                                              {"num_local_experts", 4},
                                                                              {"num_local_experts", nullptr},
                                                                              {"position_embedding_type", "nope"},
                                                                              {"position_embedding_type", nullptr}}) {
    CHECK_REFUSED(patched({{field, value}}), field);
  }
}

TEST_CASE("a token's result depends on the experts that it is routed to, and on no other") {
  const std::vector<TokenId> token{family_tokens()[0]};
  int spoiling = 0;
  for (int expert = 0; expert < 5; ++expert) {
    const Model model = load_changed("qwen3_moe", [&](json& /*config*/, Safetensors& weights) {
      weights.tensors.at(fmt::format("model.layers.3.mlp.experts.{}.down_proj.weight", expert)).fill_(NAN);
    });
    try {
      const at::Tensor logits = all_logits(model, token);
      CHECK(max_difference(logits, recorded_for_family("qwen3_moe").slice(0, 0, 1)) < 1e-3);
    } catch (const InputError&) {
      ++spoiling;
    }
  }
  CHECK(spoiling == 2);
}

TEST_CASE("a family's own settings are checked, and are part of the fingerprint") {
  const auto patched = [](const std::string& name, const json& patch) {
    return load_changed(name, [&](json& config, Safetensors& /*weights*/) { config.merge_patch(patch); });
  };
  CHECK_REFUSED(patched("qwen3_moe", {{"num_experts_per_tok", 6}}), "num_experts_per_tok");
  CHECK_REFUSED(patched("qwen3_moe", {{"mlp_only_layers", {4}}}), "mlp_only_layers");
  CHECK_REFUSED(patched("smollm3", {{"no_rope_layers", {1, 0}}}), "no_rope_layers");
  CHECK_REFUSED(patched("granite", {{"logits_scaling", 0}}), "logits_scaling");

  const std::vector<std::pair<std::string, json>> changes{
      {"qwen3_moe", {{"num_experts_per_tok", 3}}},
      {"qwen3_moe", {{"norm_topk_prob", false}}},
      {"smollm3", {{"no_rope_layers", {1, 0, 1, 1}}}},
      {"granite", {{"residual_multiplier", 0.5}}},
      {"granite", {{"embedding_multiplier", 10}}},
      {"ministral3", {{"rope_parameters", {{"llama_4_scaling_beta", 0.1}}}}}};
  for (const auto& change : changes) {
    CAPTURE(change.second);
    const TemporaryFolder folder;
    copy(family_path(change.first), folder.path());
    const std::string before = load_family(folder.path()).info()->fingerprint();
    json config = read_json(folder / "config.json");
    config.merge_patch(change.second);
    write_bytes(folder / "config.json", config.dump());
    CHECK(load_family(folder.path()).info()->fingerprint() != before);
  }
}
