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
    for (const EntryRange& chunk : open_entries(runner).split(kvpress::AutoPress::most_fitted_tokens)) {
      std::vector<std::vector<kvpress::TokenId>> probes = rereading_probes(runner, chunk);
      for (std::vector<kvpress::TokenId>& probe : probes) probe.resize(probe.size() + request_tokens);
      runner.probe_each(probes, [](const kvpress::Layer& /*layer*/, const kvpress::ProbeQueries& /*queries*/) {});
    }
  }
};

}  // namespace

KVPRESS_PLUGIN(registry) { registry.add<RepeatPassPress>(); }
