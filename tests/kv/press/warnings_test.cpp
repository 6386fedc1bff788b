#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

int64_t count_with(const Session& session, std::string_view words) {
  return std::ranges::count_if(session.warnings(),
                               [&](const std::string& warning) { return warning.find(words) != std::string::npos; });
}

}  // namespace

TEST_CASE("presses that would do nothing say so") {
  for (const auto& [spec, warning] :
       {std::pair{"snapkv", "no compression ratio"},
        {"kvzip", "no compression ratio"},
        {"simlayerkv", "evicts nothing"},
        {"pyramidkv(budget=80)", "flat budget"},
        {"think(key_channel_compression_ratio=0.5)", "frees no memory"},
        {"knorm(budget=100)", "evicted nothing"},
        {"dms(knorm, threshold=-1e9)", "evicted nothing"},
        {"duo_attention(on_the_fly_scoring=true, head_compression_ratio=0.5)", "evicted nothing"},
        {"decoding(knorm)", "evicted nothing"},
        {"finch(budget=500)", "evicted nothing"}}) {
    for (const char* const family : {"qwen3", "gemma3_text"}) {
      CAPTURE(spec, family);
      const Model& model = tiny(family).model();
      const Session session = continued(model, prefilled(model, make_press(spec), 100), 3).session;
      REQUIRE(session.warnings().size() == 1);
      CHECK(count_with(session, warning) == 1);
    }
  }
}

TEST_CASE("a press that evicts, or is asked not to, gives no warning of that") {
  const Model& model = tiny().model();
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const Session session = continued(model, prefilled(model, active_press(spec, 0.25), 400), 30).session;
    CHECK(count_with(session, "evicted nothing") == (name != "think" && session.stats().compression_ratio() == 0));
    CHECK(count_with(session, "whole budget") == 0);
  }
  CHECK(prefilled(model, make_press("knorm", Budget::ratio(0)), 50).warnings().empty());
  Session growing = prefilled(model, make_press("knorm(budget=60)"), 50);
  model.prefill(growing, random_tokens(50));
  CHECK(growing.warnings().empty());
}

TEST_CASE("a sliding window does not hide that a press evicts while decoding") {
  const Model& model = tiny("mistral").model();
  const AnyPress press = make_press("dms(random, threshold=0.02, sliding_window_size=2, decoding=true)");
  for (const int64_t new_tokens : {1, 12, 24})
    CHECK(continued(model, prefilled(model, press, 220), new_tokens).session.warnings().empty());
}

TEST_CASE("a saved cache keeps its warnings") {
  const TemporaryFolder folder;
  const Session saved = prefilled(tiny().model(), make_press("snapkv(budget=10)"), 100);
  saved.save(folder / "cache");
  const auto remake = [](const std::string& spec) { return make_press(spec); };
  CHECK(count_with(Session::load(folder / "cache", saved.model(), remake), "whole budget") == 1);
}

TEST_CASE("pins that take the whole budget give a warning") {
  const Model& model = tiny().model();
  for (const auto& [spec, pinned] :
       std::vector<std::pair<std::string, int64_t>>{{"snapkv", 64},
                                                    {"pyramidkv", 64},
                                                    {"adakv", 64},
                                                    {"chunkkv", 64},
                                                    {"merging(snapkv)", 64},
                                                    {"block(snapkv)", 64},
                                                    {"chunk(snapkv)", 64},
                                                    {"decoding(snapkv(window_size=3), compression_interval=1)", 3},
                                                    {"streaming_llm", 4},
                                                    {"compactor", 12},
                                                    {"kvzip", 4},
                                                    {"finch", 5}}) {
    CAPTURE(spec);
    const auto warnings = [&](int64_t budget) {
      return count_with(continued(model, prefilled(model, make_press(spec, Budget::count(budget)), 100), 1).session,
                        "whole budget");
    };
    CHECK(warnings(pinned) == 1);
    CHECK(warnings(pinned + 1) == 0);
  }
}

TEST_CASE("an answer that the model's length cuts off gives a warning") {
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"max_position_embeddings", 28}});
  const Model model = Model::load(folder.path(), {.devices = {device()}});
  CHECK(count_with(continued(model, prefilled(model, {}, 20), 5).session, "maximum length of 28") == 1);
  CHECK(continued(model, prefilled(model, {}, 20), 4).session.warnings().empty());
}
