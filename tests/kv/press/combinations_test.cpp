#include <set>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

using Names = std::set<std::string>;

Names operator+(Names names, const Names& more) {
  names.insert(more.begin(), more.end());
  return names;
}

// The built-in presses, by what decides where they may stand.
const Names free_scorers{"cap",    "cur",         "expected_attention", "expected_attention_stats", "keydiff",
                         "knorm",  "kvzap",       "leverage_score",     "observed_attention",       "qfilter",
                         "random", "triattention"};
const Names windowed_scorers{"critical_kv",    "h2o", "lagkv",  "proactive", "pyramidkv",
                             "random_control", "rkv", "snapkv", "tova"};
const Names one_pass_scorers{"compactor", "non_causal_attn"};
const Names stepwise_scorers = free_scorers + windowed_scorers + Names{"fastkvzip", "streaming_llm"};
const Names scorers = stepwise_scorers + one_pass_scorers;
const Names other_selectors{"adakv", "block", "chunk", "chunkkv", "critical_adakv", "entropy_gated_chunkkv", "lukv"};
const Names selectors = scorers + other_selectors;
const Names editors{"key_rerotation", "merging"};
const Names without_budget{"composed", "duo_attention", "per_layer_compression", "simlayerkv", "think"};
const Names whole_context{"attention_matching", "auto", "kvcompose", "kvzip", "restorekv"};
const Names on_context = selectors + editors + without_budget + whole_context;
const Names on_any_layer = stepwise_scorers + other_selectors + editors;
const Names followers =
    free_scorers + windowed_scorers + Names{"streaming_llm"} + other_selectors + editors + without_budget;

/// Each wrapper, and the presses that it takes.
const std::vector<std::pair<std::string, Names>> pairings{
    {"adakv({})", scorers},
    {"attention_matching({})", selectors + Names{"kvcompose", "kvzip"}},
    {"block({}, block_size=16)", stepwise_scorers},
    {"cam({}, target_size=16, compression_interval=3)", stepwise_scorers + other_selectors},
    {"chunk({}, chunk_length=25)", scorers},
    {"chunkkv({})", scorers},
    {"composed({}, knorm)", on_context},
    {"composed(adakv(knorm, compression_ratio=0.2), {})", followers},
    {"compression_ratio_decoding({}, compression_interval=3)", on_any_layer},
    {"critical_adakv({})", scorers},
    {"critical_kv({})", scorers},
    {"decoding({}, target_size=16, compression_interval=3)", on_any_layer},
    {"dms({}, threshold=1e9, sliding_window_size=8)",
     free_scorers + windowed_scorers + one_pass_scorers + Names{"fastkvzip"}},
    {"composed(adakv(knorm, budget=9), dms({}, threshold=1e9, sliding_window_size=8))",
     free_scorers + windowed_scorers + Names{"fastkvzip"}},
    {"dms({}, threshold=1e9, sliding_window_size=2, decoding=true)", free_scorers},
    {"entropy_gated_chunkkv({})", scorers},
    {"filtering({}, target_compression_ratio=0.9)", free_scorers},
    {"key_rerotation({})", selectors},
    {"lukv({}, path={})", scorers},
    {"merging({})", selectors},
    {"per_layer_compression({}, compression_ratios=[0.1, 0.5, 0.9])", selectors},
    {"prefill_decoding({}, decoding(tova, target_size=16, compression_interval=3))", on_context},
    {"prefill_decoding(adakv, {})",
     {"cam", "compression_ratio_decoding", "decoding", "dms", "filtering", "uniform_filtering"}},
    {"prefill_decoding(adakv, decoding({}, target_size=16, compression_interval=3))", on_any_layer},
    {"uniform_filtering({})", free_scorers}};

std::vector<int32_t> common(const std::vector<int32_t>& a, const std::vector<int32_t>& b) {
  std::vector<int32_t> both;
  std::ranges::set_intersection(a, b, std::back_inserter(both));
  return both;
}

/// The tokens whose key in layer 0 has a norm of at most `limit`, and the last `window`. No eviction changes those
/// keys.
std::vector<int32_t> passing(const at::Tensor& norms, double limit, int64_t window) {
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < norms.size(0); ++token) {
    if (token >= norms.size(0) - window || norms[token].item<double>() <= limit) tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

TEST_CASE("each wrapper works with exactly the presses that it should, and refuses the others when built") {
  const Model& model = tiny().model();
  for (const auto& [wrapper, expected] : pairings) {
    Names working;
    for (const auto& [name, inner] : sample_specs()) {
      const std::string spec = fmt::format(fmt::runtime(wrapper), inner, asset("lukv.safetensors"));
      CAPTURE(spec);
      AnyPress press;
      try {
        press = active_press(spec, 0.6);
      } catch (const InputError&) {
        continue;
      }
      working.insert(name);
      const Generation result = continued(model, prefilled(model, press, 90), 7);
      CHECK(result.tokens.size() == 7);
      // A filter may find every new token worth keeping; all others must evict.
      if (spec.find("filtering") == std::string::npos) CHECK(result.session.stats().compression_ratio() > 0);
    }
    CAPTURE(wrapper);
    CHECK(working == expected);
  }
}

TEST_CASE("dms judges each token by its own score, whatever else evicts") {
  const Model& model = tiny("llama").model();
  constexpr int64_t tokens = 150;
  const at::Tensor norms = prefilled(model, {}, tokens).dense(0).keys.norm(2, -1).cpu();
  const auto limit = norms.quantile(0.5).item<double>();
  const auto dms = [&](const char* scorer, int64_t window) {
    return fmt::format("dms({}, threshold={}, sliding_window_size={})", scorer, -limit, window);
  };
  const int64_t chunk = GENERATE(0, 7, 32);
  for (const std::string& other :
       {std::string("per_layer_compression(streaming_llm, compression_ratios=[0, 0, 0])"),
        std::string("simlayerkv(lazy_threshold=0, n_recent=9)"), dms("knorm", 3), dms("knorm", 16),
        std::string("dms(random, threshold=0.5, sliding_window_size=5)")}) {
    CAPTURE(chunk, other);
    const auto kept = [&](const std::string& spec) {
      return prefilled(model, make_press(spec), tokens, {}, chunk).kept()[0];
    };
    const auto alone = kept(other);
    const auto after = kept(fmt::format("composed({}, {})", other, dms("knorm", 16)));
    for (int64_t head = 0; head < norms.size(0); ++head) {
      const std::vector<int32_t> own = passing(norms[head], limit, 16);
      CHECK(std::ranges::includes(own, after[head]));
      // What random draws depends on what is left.
      if (other.find("random") == std::string::npos) CHECK(after[head] == common(alone[head], own));
    }
  }
}

TEST_CASE("dms with a scorer of whole heads judges the survivors of another press") {
  const Model& model = tiny("llama").model();
  const std::string first = "adakv(knorm, alpha_safeguard=0, budget=20)";
  const Session survivors = prefilled(model, make_press(first), 100);
  const Session both =
      prefilled(model, make_press("composed(" + first + ", dms(keydiff, threshold=-0.2, sliding_window_size=0))"), 100);
  const at::Tensor keys = prefilled(model, {}, 100).dense(0).keys.cpu();
  int64_t evicted = 0;
  for (int64_t head = 0; head < keys.size(0); ++head) {
    const std::vector<int32_t> left = survivors.kept()[0][head];
    const at::Tensor own = keys[head].index_select(0, at::tensor(left));
    const at::Tensor directions = own / own.norm(2, 1, true);
    const at::Tensor scores = -at::cosine_similarity(own, directions.mean(0, true));
    std::vector<int32_t> expected;
    for (int64_t i = 0; i < std::ssize(left); ++i) {
      if (scores[i].item<double>() >= -0.2) expected.push_back(left[i]);
    }
    CHECK(both.kept()[0][head] == expected);
    evicted += std::ssize(left) - std::ssize(expected);
  }
  CHECK(evicted > 0);
}

TEST_CASE("two equal dms presses both act") {
  const auto kept = [](const char* second_threshold) {
    const std::string spec =
        fmt::format("composed({0}-0.2), {0}{1}))", "dms(keydiff, sliding_window_size=8, threshold=", second_threshold);
    return prefilled(tiny("llama").model(), make_press(spec), 100, {}, 30).kept();
  };
  CHECK(kept("-0.2") == kept("-0.2000001"));
  CHECK(kept("-0.2") != kept("-1e9"));
}

TEST_CASE("dms does not take a question's tokens for those that wait in its window") {
  const Model& model = tiny("llama").model();
  Session session = prefilled(model, make_press("dms(knorm, threshold=0, sliding_window_size=4)"), 20);
  model.forward(session, random_tokens(6, 1), Phase::question);
  model.prefill(session, random_tokens(10, 2));
  CHECK(session.kept()[0][0] == joined(span_of(20, 26), span_of(32, 36)));
}
