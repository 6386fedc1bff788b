#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

const std::vector<std::string> families{"llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3_text"};

at::Tensor next_logits(const Model& model, Session session) {
  return model.forward(session, random_tokens(5, 1), Phase::question);
}

}  // namespace

TEST_CASE("a question at once equals token by token, over unequal layers and heads") {
  for (const std::string& family : families) {
    const Model& model = tiny(family).model();
    Session at_once =
        prefilled(model, make_press("adakv(pyramidkv(window_size=4, beta=4), compression_ratio=0.5)"), 200);
    Session stepwise = at_once.fork();
    const std::vector<TokenId> question = random_tokens(40, 1);
    const at::Tensor all = model.forward(at_once, question, Phase::question, Logits::all);
    std::vector<at::Tensor> rows;
    rows.reserve(question.size());
    for (const TokenId& token : question) rows.push_back(model.forward(stepwise, {&token, 1}, Phase::generated));
    CHECK(max_difference(at::cat(rows), all) < 2e-3);
  }
}

TEST_CASE("16-bit types and quantized caches stay close to float32", "[gpu-routes]") {
  const AnyPress press = make_press("adakv(streaming_llm, compression_ratio=0.5)");
  const at::Tensor exact = next_logits(tiny().model(), prefilled(tiny().model(), press, 300));
  const auto error = [&](at::ScalarType type, std::optional<RowType> cache) {
    const Model& model = tiny("qwen3", type).model();
    return ((next_logits(model, prefilled(model, press, 300, {cache})) - exact).norm() / exact.norm()).item<double>();
  };
  CHECK(error(at::kHalf, {}) < 0.02);
  CHECK(error(at::kBFloat16, {}) < 0.15);
  CHECK(error(at::kFloat, RowType::int8) < 0.15);
  CHECK(error(at::kFloat, RowType::int8) < error(at::kFloat, RowType::int4) / 4);
  // Logits that had nothing to do with the exact ones would give 1.41.
  CHECK(error(at::kFloat, RowType::int4) < 0.2);
}

TEST_CASE("a long question in float16 stays close to float32, over unequal heads and in sliding windows",
          "[gpu-routes]") {
  for (const std::string& family : families) {
    for (const char* const spec : {"none", "adakv(random, compression_ratio=0.5)"}) {
      CAPTURE(family, spec);
      const auto logits = [&](at::ScalarType type) {
        const Model& model = tiny(family, type).model();
        Session session = prefilled(model, make_press(spec), 150);
        return model.forward(session, random_tokens(30, 1), Phase::question, Logits::all);
      };
      const at::Tensor exact = logits(at::kFloat);
      CHECK(((logits(at::kHalf) - exact).norm() / exact.norm()).item<double>() < 0.02);
    }
  }
}

TEST_CASE("random weights need only a config, and take no other model's saved cache") {
  const TemporaryFolder folder;
  for (const std::string& family : families) {
    CAPTURE(family);
    write_bytes(folder / "config.json", read_bytes(tiny_model(family) / "config.json"));
    const Model model = Model::with_random_weights(folder.path(), {.devices = {device()}});
    CHECK(model.info()->dtype == Model::load(tiny_model(family)).info()->dtype);
    CHECK(next_logits(model, prefilled(model, {}, 20)).std().item<double>() > 0.01);
    prefilled(model, {}, 20).save(folder / "cache");
    const Model other = Model::with_random_weights(folder.path(), {.devices = {device()}});
    CHECK_REFUSED(Session::load(folder / "cache", other.info(), [](const std::string&) { return AnyPress(); }),
                  "fingerprint");
  }
  CHECK_REFUSED(Model::with_random_weights(folder / "nothing"), "config.json");
}

TEST_CASE("a chunked prefill that evicts nothing equals one pass") {
  for (const std::string& family : families) {
    CAPTURE(family);
    const Model& model = tiny(family).model();
    const int64_t tokens = family == "phi3" ? 1100 : 300;  // Beyond its short RoPE
    const Session chunked = prefilled(model, make_press("snapkv(budget=4000)"), tokens, {}, 37);
    CHECK(max_difference(next_logits(model, chunked.fork()), next_logits(model, prefilled(model, {}, tokens))) < 2e-3);
  }
}

TEST_CASE("a chunked prefill bounds the peak, under every press with a budget") {
  const Model& model = tiny().model();
  const int64_t bound = prefilled(model, {}, 256 + 128).stats().bytes;
  int bounded = 0;
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const AnyPress press = active_press(spec);
    if (press->target() && press->schedule().context) {
      const CacheStats stats = prefilled(model, press.with(Budget::count(256)), 1500, {}, 128).stats();
      CHECK(std::abs(stats.entries_per_head() - 256) < 1);
      CHECK(stats.peak_bytes < 1.3 * bound);
      ++bounded;
    }
  }
  CHECK(bounded > 20);
  CHECK(prefilled(model, make_press("knorm(compression_ratio=0.75)"), 1000, {}, 128).stats().entries_per_head() == 250);
}

TEST_CASE("one recorded prefill serves every press") {
  const Model& model = tiny().model();
  const Session whole =
      prefilled(model, {}, 150, {.record = Needs{.queries = Needs::all, .hidden_states = Needs::all}});
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    Session shared = whole.fork_with(active_press(spec));
    model.finish_context(shared, random_tokens(150));
    CHECK(continued(model, shared.fork(), 8).session.kept() ==
          continued(model, prefilled(model, active_press(spec), 150), 8).session.kept());
  }
}

TEST_CASE("both spellings of a config give one model") {
  const TemporaryFolder folder;
  copy_model("gemma3_text", folder.path(),
             json::parse(R"({"rope_scaling": null, "rope_theta": null, "rope_local_base_freq": null,
      "sliding_window_pattern": null, "torch_dtype": null, "dtype": "float32",
      "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
      "rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6},
                          "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}})"));
  const Model respelled = Model::load(folder.path(), {.devices = {device()}});
  const Model& original = tiny("gemma3_text").model();
  CHECK(
      next_logits(respelled, prefilled(respelled, {}, 100)).equal(next_logits(original, prefilled(original, {}, 100))));
}

TEST_CASE("bad checkpoints are refused with the cause") {
  const TemporaryFolder folder;
  for (const auto& [patch, cause] :
       std::vector<std::pair<json, std::string>>{{{{"model_type", "mamba"}}, "mamba"},
                                                 {{{"hidden_size", 64}}, "config.json implies"},
                                                 {{{"num_hidden_layers", 4}}, "lacks the tensor"},
                                                 {{{"num_hidden_layers", 2}}, "more layers"},
                                                 {{{"num_key_value_heads", 4}}, "must divide"},
                                                 {{{"vocab_size", "many"}}, "vocab_size"},
                                                 {{{"num_hidden_layers", 1e12}}, "num_hidden_layers"},
                                                 {{{"rope_scaling", {{"rope_type", "dynamic"}}}}, "dynamic"},
                                                 {{{"quantization_config", {{"bits", 4}}}}, "quantization_config"}}) {
    copy_model("llama", folder.path(), patch);
    CHECK_REFUSED(Model::load(folder.path()), cause);
  }
  copy_model("llama", folder.path());
  const std::filesystem::path shard = folder / "model-00002-of-00002.safetensors";
  resize_file(shard, file_size(shard) - 1);
  CHECK_REFUSED(Model::load(folder.path()), "cut short");
  remove(shard);
  CHECK_REFUSED(Model::load(folder.path()), "model-00002-of-00002");
}

TEST_CASE("a NaN weight is an error wherever it is") {
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path());
  for (const auto& entry : read_safetensors(tiny_model("qwen3") / "model.safetensors").tensors) {
    CAPTURE(entry.first);
    Safetensors weights = read_safetensors(tiny_model("qwen3") / "model.safetensors");
    weights.tensors.at(entry.first).view({-1})[5] = NAN;
    write_safetensors(folder / "model.safetensors", weights);
    const Model model = Model::load(folder.path(), {.devices = {device()}});
    CHECK_REFUSED(continued(model, prefilled(model, {}, 30), 2), "non-finite logits");
  }
}

TEST_CASE("input that does not fit is refused before anything changes") {
  const Model& model = tiny().model();
  Session session = prefilled(model, {}, 10);
  CHECK_REFUSED(model.prefill(session, random_tokens(4090)), "maximum length is 4096");
  CHECK_REFUSED(model.forward(session, std::vector<TokenId>{1536}, Phase::question), "vocabulary");
  CHECK_REFUSED(tiny("llama").model().forward(session, random_tokens(1), Phase::question), "another model");
  CHECK(session.tokens_seen() == 10);
}

TEST_CASE("layers are placed by free memory") {
  const std::vector<int64_t> layers(8, 10);
  const auto place = [&](int64_t ends, const std::vector<int64_t>& free) {
    return place_layers(layers, ends, ends, free);
  };
  CHECK(place(0, {100, 100}) == std::vector<size_t>{0, 0, 0, 0, 1, 1, 1, 1});
  CHECK(place(0, {300, 100}) == std::vector<size_t>{0, 0, 0, 0, 0, 0, 1, 1});
  CHECK(place(20, {100, 100, 100}) == std::vector<size_t>{0, 0, 1, 1, 1, 1, 2, 2});
  CHECK(place(0, {5, 80}) == std::vector<size_t>(8, 1));
  CHECK_REFUSED(place(1, {40, 40}), "do not fit");
  CHECK_REFUSED(parse_device("gpu"), "unknown device");
  CHECK_REFUSED(parse_device("cuda:99"), "CUDA");
}
