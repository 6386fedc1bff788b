#include <kvpress/core/safetensors.hpp>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/presses/knorm.hpp>

#include "support/gguf.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Model quantized(const std::filesystem::path& path, WeightFormat format) {
  return Model::load(path, {.dtype = at::kFloat, .devices = {device()}, .weights = format});
}

Model mixed_model() { return quantized(gguf_file("mixed.gguf"), WeightFormat::stored); }

/// The tiny qwen3, with `change` made to each of its matrices.
void write_changed_matrices(const std::filesystem::path& folder, const std::function<at::Tensor(at::Tensor)>& change) {
  copy_model("qwen3", folder);
  Safetensors weights = read_safetensors(folder / "model.safetensors");
  for (auto& entry : weights.tensors) {
    if (entry.second.dim() == 2) entry.second = change(entry.second.to(at::kFloat));
  }
  write_safetensors(folder / "model.safetensors", weights);
}

}  // namespace

TEST_CASE("every quantized type of GGUF holds the numbers that the gguf package reads", "[gpu-routes]") {
  const auto recorded = read_safetensors(gguf_file("logits.safetensors")).tensors;
  const std::vector<TokenId> tokens = token_list(recorded.at("tokens"));
  const at::Tensor& exact = recorded.at("unpacked");
  // Rounding the inputs of the products costs us no more than it costs llama.cpp.
  const double their_error = relative_error(recorded.at("llama.cpp"), exact);
  CHECK(relative_error(all_logits(mixed_model(), tokens), exact) < their_error);
  CHECK(relative_error(all_logits(mixed_model(), tokens), recorded.at("llama.cpp")) < 2 * their_error);

  const ops::KernelScope twins(ops::Kernels::reference);
  CHECK(relative_error(all_logits(mixed_model(), tokens), exact) < 1e-5);
}

TEST_CASE("the CPU does not round the floats in a quantized file to the model's type") {
  const auto logits = [](at::ScalarType type) {
    const Model model = Model::load(gguf_file("mixed.gguf"), {type});
    Session session(model.info(), {}, {RowType::float32});
    return model.forward(session, std::vector<TokenId>{7, 8, 9}, Phase::context);
  };
  CHECK(logits(at::kBFloat16).equal(logits(at::kFloat)));
}

TEST_CASE("weights that are quantized as they load stay close to the checkpoint's, in every family") {
  for (const char* const family : {"llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3_text"}) {
    CAPTURE(family);
    const std::vector<TokenId> tokens = random_tokens(30);
    const auto error = [&](WeightFormat format) {
      return relative_error(all_logits(quantized(tiny_model(family), format), tokens),
                            all_logits(tiny(family).model(), tokens));
    };
    // Logits that had nothing to do with the exact ones would give 1.41.
    CHECK(error(WeightFormat::int4) < 0.7);
    CHECK(error(WeightFormat::int8) < error(WeightFormat::int4) / 5);
  }
}

TEST_CASE("weights that lie on a format's levels lose nothing") {
  const TemporaryFolder folder;
  write_changed_matrices(folder.path(), [](const at::Tensor& matrix) {
    const at::Tensor levels = (matrix / matrix.std() * 3).round().clamp(-7, 7).view({-1, 32});
    levels.select(1, 5).fill_(-8);
    levels[1].zero_();
    return (levels * (at::arange(levels.size(0)) % 2 * 2 - 1).unsqueeze(1) / 32).view(matrix.sizes());
  });
  const ops::KernelScope twins(ops::Kernels::reference);
  const auto logits = [&](WeightFormat format) {
    return all_logits(quantized(folder.path(), format), random_tokens(9));
  };
  CHECK(relative_error(logits(WeightFormat::int8), logits(WeightFormat::stored)) < 1e-5);
  CHECK(relative_error(logits(WeightFormat::int4), logits(WeightFormat::stored)) < 1e-5);
}

TEST_CASE("a damaged weight is reported, and never rounded to something plausible") {
  const float damage = GENERATE(NAN, INFINITY, -1e9F);
  const TemporaryFolder folder;
  write_changed_matrices(folder.path(),
                         [&](const at::Tensor& matrix) { return matrix.clone().index_put_({7, 70}, damage); });
  CHECK_REFUSED(quantized(folder.path(), WeightFormat::int4), "q_proj.weight cannot be quantized");

  Safetensors weights = read_safetensors(tiny_model("qwen3") / "model.safetensors");
  weights.tensors.at("model.layers.1.post_attention_layernorm.weight")[3] = std::isfinite(damage) ? NAN : damage;
  write_safetensors(folder / "model.safetensors", weights);
  CHECK_REFUSED(all_logits(quantized(folder.path(), WeightFormat::int8), random_tokens(3)), "non-finite");
}

TEST_CASE("with quantized weights, a batch of any size changes no bit") {
  if (!device().is_cpu() || ops::active_kernels() == ops::Kernels::reference)
    SKIP("it is a promise of the CPU's kernels");
  const Model model = quantized(tiny_model("llama"), WeightFormat::int4);
  const auto first_logits = [&](int64_t size) {
    std::vector<Session> sessions;
    sessions.reserve(size);
    for (int64_t i = 0; i < size; ++i) sessions.push_back(prefilled(model, {}, 5 + i));
    return logits_of_steps(model, sessions, {size, size}).index({at::tensor({int64_t{0}, size})});
  };
  for (const int64_t size : {2, 3, 7, 13, 33}) CHECK(first_logits(size).equal(first_logits(1)));
}

TEST_CASE("every press works on quantized weights") {
  const Model model = quantized(tiny_model("qwen3"), WeightFormat::int4);
  for (const auto& entry : sample_specs()) {
    CAPTURE(entry.second);
    const Session session = prefilled(model, active_press(entry.second), 90);
    CHECK(continued(model, session.fork(), 6).tokens.size() == 6);
  }
  const Pipeline pipeline = Pipeline::load(gguf_file("mixed.gguf"), {.devices = {device()}});
  const std::string text = read_bytes(source_dir() / "examples/data/handbook.txt").substr(0, 120);
  for (const std::string& spec : specs_without_assets()) {
    if (spec.starts_with("per_layer")) continue;  // It has ratios for three layers.
    CAPTURE(spec);
    const AnswerOptions options{.generate = {.max_new_tokens = 2, .ignore_stop_tokens = true}};
    CHECK(pipeline.answer(pipeline.compress(text, active_press(spec)), "Who?", options).tokens.size() == 2);
  }
}

TEST_CASE("a press sees the output projection that the model computes with") {
  struct Witness : Press<Witness, KnormPress> {
    std::shared_ptr<std::vector<at::Tensor>> seen = std::make_shared<std::vector<at::Tensor>>();
    Needs needs() const override { return {.output_projection = true}; }
    void observe(Layer& layer) const override { seen->push_back(layer.activations().output_projection.cpu()); }
  };
  const auto stored = read_safetensors(tiny_model("qwen3") / "model.safetensors").tensors;
  const at::Tensor exact = stored.at("model.layers.2.self_attn.o_proj.weight").to(at::kFloat);
  const auto seen = [&](WeightFormat format) {
    const Witness witness;
    prefilled(quantized(tiny_model("qwen3"), format), witness, 10);
    return witness.seen->at(2);
  };
  const auto error = [&](WeightFormat format) { return relative_error(seen(format), exact); };
  CHECK(error(WeightFormat::stored) == 0);
  // Rounding normal numbers by the largest of each 32 loses 0.0053 in 8 bits, and 0.086 in 4.
  CHECK_THAT(error(WeightFormat::int8), Catch::Matchers::WithinAbs(0.0045, 0.0005));
  CHECK_THAT(error(WeightFormat::int4), Catch::Matchers::WithinAbs(0.08, 0.004));

  // A model loses most when the largest weight of a block is clipped, so that one is rounded more closely than most.
  for (const WeightFormat format : {WeightFormat::int8, WeightFormat::int4}) {
    const at::Tensor errors = (seen(format) - exact).abs().reshape({-1, 32});
    const at::Tensor largest = exact.abs().reshape({-1, 32}).argmax(1, /*keepdim=*/true);
    CHECK(errors.gather(1, largest).mean().item<double>() < errors.mean().item<double>());
  }
}

TEST_CASE("a saved cache belongs to one quantization") {
  const TemporaryFolder folder;
  const auto open_with = [&](const Model& model) {
    return Session::load(folder / "cache", model.info(), [](const std::string&) { return AnyPress(); });
  };
  prefilled(quantized(tiny_model("qwen3"), WeightFormat::int4), {}, 20).save(folder / "cache");
  CHECK(open_with(quantized(tiny_model("qwen3"), WeightFormat::int4)).tokens_seen() == 20);
  for (const WeightFormat other : {WeightFormat::stored, WeightFormat::int8})
    CHECK_REFUSED(open_with(quantized(tiny_model("qwen3"), other)), "fingerprint");

  std::string bytes = read_bytes(gguf_file("mixed.gguf"));
  write_bytes(folder / "copy", bytes);
  CHECK(Model::load(folder / "copy").info()->fingerprint() == mixed_model().info()->fingerprint());
  bytes[bytes.size() / 2] ^= 1;
  write_bytes(folder / "changed", bytes);
  CHECK(Model::load(folder / "changed").info()->fingerprint() != mixed_model().info()->fingerprint());
}
