// A plugin whose press makes `auto`'s repeat pass and nothing else, so that `kvpress bench` gives its time.
#include <kvpress/press/plugin.hpp>
#include <kvpress/press/rereading.hpp>
#include <kvpress/presses/auto.hpp>

namespace {

struct RepeatPassPress : kvpress::Press<RepeatPassPress> {
  static constexpr std::string_view name = "repeat_pass";
  static constexpr std::string_view summary = "only repeats the context, as auto does";

  kvpress::Schedule schedule() const override { return {.whole_context = true}; }

  void after_context(kvpress::Runner& runner) const override {
    using namespace kvpress::fitting;
    // `bench` has no tokenizer and no template. Theirs would add about this many to a probe.
    constexpr size_t request_tokens = 14;
    constexpr int64_t passage_tokens = 112;  // As at shrink=8
    for (const kvpress::TokenRange chunk : open_range(runner).split(kvpress::AutoPress::most_fitted_tokens)) {
      auto probes = rereading_probes(runner.prompt(), text_to_reread(runner, chunk), passage_tokens);
      for (std::vector<kvpress::TokenId>& probe : probes) probe.resize(probe.size() + request_tokens);
      runner.probe_each(probes, chunk, [](const kvpress::Layer& /*layer*/, const kvpress::ProbeQueries& /*asked*/) {});
    }
  }
};

}  // namespace

KVPRESS_PLUGIN(registry) { registry.add<RepeatPassPress>(); }
