#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Model spread(const std::string& family) {
  Model model = Model::load(tiny_model(family), {at::kFloat, cuda_devices()});
  REQUIRE(model.info()->layers.front().device != model.info()->layers.back().device);
  return model;
}

/// Saves and loads the session on the way, which must put each layer back on its device.
Generation answer(const Model& model, const AnyPress& press, int64_t context_tokens) {
  const TemporaryFolder folder;
  continued(model, prefilled(model, press, context_tokens), 3).session.save(folder / "cache");
  const auto from_spec = [](const std::string& spec) { return make_press(spec); };
  return continued(model, Session::load(folder / "cache", model.info(), from_spec), 5);
}

}  // namespace

TEST_CASE("two devices give what one gives under every press, with assets and re-rotation") {
  const Model model = spread("qwen3");
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const Generation got = answer(model, active_press(spec), 40);
    const Generation expected = answer(tiny().model(), active_press(spec), 40);
    CHECK(got.logprobs == expected.logprobs);
    CHECK(got.session.kept() == expected.session.kept());
  }
}

TEST_CASE("two devices give what one gives for every family, as LongRoPE turns re-rotated keys") {
  for (const char* const family : {"llama", "qwen2", "mistral", "phi3", "gemma3_text"}) {
    CAPTURE(family);
    const Model model = spread(family);
    const std::optional<LongRope>& long_rope = model.info()->long_rope;
    const int64_t tokens = long_rope ? long_rope->after - 8 : 110;
    const AnyPress press = make_press("key_rerotation(adakv(knorm), budget=30)");
    CHECK(answer(model, press, tokens).logprobs == answer(tiny(family).model(), press, tokens).logprobs);
  }
}
