#include <kvpress/presses/adakv.hpp>
#include <kvpress/presses/decoding.hpp>
#include <kvpress/presses/knorm.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("specs come back with every default filled in") {
  const std::string full = "adakv(snapkv(window_size=64, kernel_size=5), alpha_safeguard=0.2)";
  for (const char* const spec : {"adakv", " AdaKV ( Snap_KV , ) ", "AdaKVPress(press=snapkv(window_size=64.0))"})
    CHECK(make_press(spec).spec() == full);
  CHECK(AnyPress(AdaKVPress()).spec() == full);
  CHECK_FALSE(make_press("none", Budget::ratio(0.5)));
  CHECK(make_press("composed([knorm, tova])").spec() == "composed(knorm, tova)");
}

TEST_CASE("the caller's budget goes first, then the outermost spec's") {
  const auto kept = [](const std::string& spec, std::optional<Budget> budget = {}) {
    return prefilled(tiny().model(), make_press(spec, budget), 100).stats().entries_per_head();
  };
  CHECK(kept("adakv(knorm(budget=7))") == 7);
  CHECK(kept("adakv(knorm(budget=7), compression_ratio=0.9)") == 10);
  CHECK(kept("adakv(knorm(budget=7), compression_ratio=0.9)", Budget::count(33)) == 33);
  CHECK(kept("composed(knorm(compression_ratio=0.5), tova)", Budget::ratio(0.8)) == 20);
  CHECK(kept("proactive") == 50);
  CHECK(kept("proactive(budget=30)") == 30);
}

TEST_CASE("bad specs name their cause") {
  for (const auto& [spec, cause] :
       std::vector<std::pair<std::string, std::string>>{{"snapkw", "did you mean 'snapkv'"},
                                                        {"snapkv(windowsize=3)", "did you mean 'window_size'"},
                                                        {"snapkv(compression_ratio=1)", "[0, 1)"},
                                                        {"snapkv(compression_ratio=nan)", "[0, 1)"},
                                                        {"snapkv(window_size=0)", "at least 1"},
                                                        {"snapkv(window_size=1.5)", "whole number"},
                                                        {"snapkv(window_size=1e30)", "whole number"},
                                                        {"snapkv(window_size=2, window_size=3)", "twice"},
                                                        {"snapkv(kernel_size=4)", "odd"},
                                                        {"snapkv(0.5)", "name=value"},
                                                        {"knorm(budget=3, compression_ratio=0.5)", "not both"},
                                                        {"lagkv(cross_scoring=1)", "true or false"},
                                                        {"adakv(snapkv", "character 13"},
                                                        {"", "expected a name"},
                                                        {"adakv(adakv)", "a scorer"},
                                                        {"decoding", "base_press"},
                                                        {"dms(knorm)", "threshold"},
                                                        {"filtering(snapkv)", "pins the newest"},
                                                        {"dms(tova, threshold=0, decoding=true)", "pins the newest"},
                                                        {"dms(streaming_llm, threshold=0)", "pins every entry"},
                                                        {"decoding(compactor)", "whole context"},
                                                        {"decoding(kvzip)", "whole context"},
                                                        {"composed(knorm, kvzip)", "must come first"},
                                                        {"prefill_decoding(snapkv, knorm)", "while decoding"},
                                                        {"kvzap(path=\"/no/such/folder\")", "does not exist"},
                                                        {"proactive(prototype_path=\"no/such\")", "does not exist"},
                                                        {std::string(10'000, '['), "nested"},
                                                        {std::string(100'000, 'a'), "64 KiB"}}) {
    CAPTURE(spec.substr(0, 80));
    CHECK_REFUSED(make_press(spec), cause);
  }
  CHECK_THROWS_AS(make_press("think", Budget::ratio(0.5)), TakesNoBudget);
}

TEST_CASE("wrappers check what they can at compile time") {
  STATIC_CHECK(std::is_constructible_v<AnyScorer, KnormPress>);
  STATIC_CHECK(std::is_constructible_v<DecodingPress, AdaKVPress>);
  STATIC_CHECK_FALSE(std::is_constructible_v<AnyScorer, AdaKVPress>);
  STATIC_CHECK_FALSE(std::is_constructible_v<AnyBudgeted, DecodingPress>);
}

TEST_CASE("assets are checked against the model") {
  for (const char* const name : {"kvzap", "qfilter", "fastkvzip", "lukv", "duo_attention", "expected_attention_stats",
                                 "restorekv", "proactive"}) {
    CAPTURE(name);
    CHECK_REFUSED(prefilled(tiny("llama").model(), active_press(sample_specs().at(name)), 20),
                  "does not fit this model");
  }
  const TemporaryFolder folder;
  write_bytes(folder / "prototypes.pkl", "\x80\x04\x95 a pickle");
  CHECK_REFUSED(make_press(fmt::format("proactive(prototype_path={:?})", (folder / "prototypes.pkl").string())),
                "kvpress profile");
  CHECK_THROWS_WITH(make_press("kvzap(model_type=\"linear\")").bound_to(tiny().model().info()),
                    Catch::Matchers::ContainsSubstring("nvidia/KVzap-linear-qwen3"));
}
