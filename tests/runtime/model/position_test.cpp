#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr int64_t mistral_window = 96;

at::Tensor logits_after(const Model& model, Session session) {
  return model.forward(session, random_tokens(5, 1), Phase::question);
}

/// Those of sample_specs() that fit any model, and some that edit or combine.
std::vector<std::string> specs_for_any_model() {
  std::vector<std::string> specs{"dms(knorm, threshold=-5.6, sliding_window_size=8, decoding=true)",
                                 "dms(keydiff, threshold=0, decoding=true)", "decoding(keydiff)",
                                 "composed(dms(random, threshold=0.3), tova)"};
  std::ranges::move(specs_without_assets(), std::back_inserter(specs));
  return specs;
}

}  // namespace

TEST_CASE("sliding windows go by position", "[gpu-routes]") {
  const Model& mistral = tiny("mistral").model();
  const at::Tensor whole = logits_after(mistral, prefilled(mistral, {}, 400));
  for (const char* const spec : {"streaming_llm", "knorm", "adakv", "merging(knorm)", "kvzip", "compactor"}) {
    CAPTURE(spec);
    const Session pressed = prefilled(mistral, make_press(spec, Budget::count(mistral_window - 1)), 400);
    CHECK(max_difference(logits_after(mistral, pressed.fork()), whole) < 1e-4);
  }
  const KeptTokens hybrid = prefilled(tiny("gemma3_text").model(), make_press("knorm(budget=10)"), 400).kept();
  CHECK(hybrid[0][0] == span_of(337, 400));
  CHECK(hybrid[2][0].size() == 10);
}

TEST_CASE("a budget is spent only on entries within the sliding window") {
  const Model& model = tiny("mistral").model();
  for (const std::string& spec : specs_for_any_model()) {
    CAPTURE(spec);
    const AnyPress press = active_press(spec);
    if (!press->target() || !press->schedule().context || spec.starts_with("composed")) continue;
    const Session session = prefilled(model, press.with(Budget::count(40)), 400);
    CHECK(std::abs(session.stats().entries_per_head() - 40) < 1);
    for (const auto& layer : session.kept()) {
      for (const auto& head : layer) CHECK((head.empty() || head.front() > 400 - mistral_window));
    }
  }
  // Layer 0's keys do not depend on the press, so the smallest norms in the window can be found without it.
  const DenseLayer window = prefilled(model, {}, 400).dense(0);
  const at::Tensor smallest = std::get<1>(window.keys[0].norm(2, -1).topk(40, 0, /*largest=*/false));
  const at::Tensor expected = std::get<0>(window.positions[0].take(smallest).sort()).to(at::kCPU, at::kInt);
  CHECK(at::tensor(prefilled(model, make_press("knorm(budget=40)"), 400).kept()[0][0]).equal(expected));
}

TEST_CASE("wrappers that should change nothing change nothing in a sliding window either") {
  const Model& model = tiny("mistral").model();
  const auto kept = [&](const char* spec, int64_t protected_tokens) {
    return prefilled(model, make_press(spec, Budget::count(40)), 400, {.protected_tokens = protected_tokens}).kept();
  };
  CHECK(kept("critical_kv(knorm, first_stage_ratio=1)", 0) == kept("knorm", 0));
  for (const int64_t protected_tokens : {0, 10, 320}) {
    CAPTURE(protected_tokens);
    CHECK(kept("block(knorm, block_size=50)", protected_tokens) == kept("knorm", protected_tokens));
    CHECK(kept("chunk(knorm, chunk_length=100)", protected_tokens) == kept("knorm", protected_tokens));
  }
}

TEST_CASE("no press makes a sliding layer's cache larger than it is without one") {
  const Model& model = tiny("mistral").model();
  const int64_t protected_tokens = GENERATE(0, 150);
  const CacheStats plain = continued(model, prefilled(model, {}, 220), 40).session.stats();
  for (const std::string& spec : specs_for_any_model()) {
    CAPTURE(spec, protected_tokens);
    const Session context = prefilled(model, active_press(spec, 0.7), 220, {.protected_tokens = protected_tokens});
    const Session answered = continued(model, context.fork(), 40).session;
    for (const Session* const session : {&context, &answered}) {
      CHECK(session->stats().entries <= plain.entries);
      CHECK(session->stats().bytes <= 1.15 * plain.bytes);
    }
    for (const auto& layer : context.kept()) {
      for (const auto& head : layer)
        CHECK(std::ranges::includes(head, span_of(125, std::max<int32_t>(125, protected_tokens))));
    }
  }
}

TEST_CASE("a saved cache knows which protected tokens have left the window") {
  const Model& model = tiny("mistral").model();
  const TemporaryFolder folder;
  const AnyPress press = make_press("decoding(knorm, target_size=10, compression_interval=3)");
  const Session context = prefilled(model, press, 150, {.protected_tokens = 80});
  context.save(folder / "cache");
  Session loaded =
      Session::load(folder / "cache", model.info(), [](const std::string& spec) { return make_press(spec); });
  const KeptTokens kept = continued(model, std::move(loaded), 3).session.kept();
  CHECK(kept == continued(model, context.fork(), 3).session.kept());
  CHECK(kept[0][0].size() == (80 - (157 - 95)) + 10);
}

TEST_CASE("when LongRoPE switches, the cached keys become those of a sequence that was long from the start") {
  const Model& model = tiny("phi3").model();
  const std::vector<TokenId> tokens = random_tokens(1030);
  const auto fed = [&](const char* spec, size_t context) {
    Session session(model.info(), make_press(spec));
    model.prefill(session, std::span(tokens).first(context));
    for (size_t i = context; i < tokens.size(); ++i) model.forward(session, {&tokens[i], 1}, Phase::generated);
    return session;
  };
  // In layer 0 a key depends on its token and position alone. The short range ends after 1,024 tokens.
  const at::Tensor long_keys = fed("none", 1030).dense(0).keys;
  CHECK(max_difference(prefilled(model, {}, 1020).dense(0).keys, long_keys.slice(1, 0, 1020)) > 0.1);
  for (const char* const spec : {"none", "knorm(budget=100)"}) {
    const DenseLayer turned = fed(spec, 1020).dense(0);
    CHECK(max_difference(turned.keys, long_keys.take_along_dim(turned.positions.unsqueeze(2), 1)) < 2e-3);
  }
  const char* const moved = "key_rerotation(streaming_llm, budget=100)";
  const DenseLayer turned = fed(moved, 1020).dense(0);
  const at::Tensor sinks = model.info()->long_rope->rope.shift(long_keys.slice(1, 0, 4), at::full({4}, 920, device()));
  CHECK(max_difference(turned.keys.slice(1, 0, 4), sinks) < 2e-3);

  const TemporaryFolder folder;
  fed("none", 1020).save(folder / "cache");
  Session loaded = Session::load(folder / "cache", model.info(), [](const std::string&) { return AnyPress(); });
  CHECK(max_difference(logits_after(model, loaded.fork()), logits_after(model, fed("none", 1020))) < 1e-4);
}
