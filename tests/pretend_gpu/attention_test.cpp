#include <kvpress/ops/kernels.hpp>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using pretend_gpu::Counts;
using pretend_gpu::take_counts;

namespace {

const std::string flash = "aten::_flash_attention_forward";
const std::string own_kernel = "attend_share";

Counts counts_of_question(const Model& model, Session session, int64_t tokens) {
  take_counts();
  model.forward(session, random_tokens(tokens, 1), Phase::question, Logits::none);
  return take_counts();
}

}  // namespace

TEST_CASE("a question over heads of unequal length is one fused call a layer, with no copy of the cache") {
  const auto [type, tokens, kernel] =
      GENERATE(table<at::ScalarType, int64_t, std::string>({{at::kBFloat16, 20, flash},
                                                            {at::kHalf, 16, flash},
                                                            {at::kBFloat16, 5, own_kernel},
                                                            {at::kFloat, 20, own_kernel}}));
  CAPTURE(type, tokens);
  const Model& model = tiny("qwen3", type).model();
  const Session context = prefilled(model, make_press("adakv(knorm, compression_ratio=0.25)"), 1000);
  const KeptTokens kept = context.kept();
  REQUIRE(kept[0][0].size() != kept[0][1].size());

  Counts counts = counts_of_question(model, context.fork(), tokens);
  CHECK(counts.launches[kernel] == 2);  // Without logits, the last of the 3 layers does not attend.
  CHECK(counts.launches[flash] + counts.launches[own_kernel] == 2);
  CHECK(counts.attention_shapes == 0);
  CHECK(pretend_gpu::total(counts.syncs) == 1);
  const int64_t bytes_of_a_head = context.stats().bytes / context.stats().heads / 2;
  CHECK(counts.largest_allocation < bytes_of_a_head / 2);
}

TEST_CASE("no press, window, chunk or cache type makes attention shapes for cuDNN to plan") {
  const ops::KernelScope scope(GENERATE(ops::Kernels::automatic, ops::Kernels::reference));
  const char* const family = GENERATE("qwen3", "mistral", "gemma3_text");
  const Model& model = tiny(family, at::kBFloat16).model();
  for (const auto& [spec, chunk, cache] :
       std::vector<std::tuple<std::string, int64_t, RowType>>{{"adakv(knorm)", 40, RowType::bfloat16},
                                                              {"kvzip", 0, RowType::bfloat16},
                                                              {"adakv(knorm)", 0, RowType::int8}}) {
    CAPTURE(family, spec, ops::active_kernels());
    take_counts();
    continued(model, prefilled(model, active_press(spec), 130, {cache}, chunk), 3);
    // The twin has one, for the first tokens.
    CHECK(take_counts().attention_shapes <= (ops::active_kernels() == ops::Kernels::reference ? 1 : 0));
  }
}

TEST_CASE("flash attention takes a sliding window only while no entry within it can be gone") {
  const Model& model = tiny("mistral", at::kBFloat16).model();  // Its window has 96 positions.
  const auto uses_flash = [&](Session session) {
    return !counts_of_question(model, std::move(session), 20).launches.contains(own_kernel);
  };
  CHECK(uses_flash(prefilled(model, {}, 200)));
  CHECK(uses_flash(prefilled(model, active_press("knorm"), 76)));
  CHECK_FALSE(uses_flash(prefilled(model, active_press("knorm"), 77)));
  CHECK_FALSE(uses_flash(prefilled(model, make_press("dms(knorm, threshold=0, sliding_window_size=4)"), 200)));
  CHECK_FALSE(uses_flash(prefilled(model, active_press("merging(knorm)"), 200)));

  const auto reloaded = [](const Session& session) {
    const TemporaryFolder folder;
    session.save(folder / "cache");
    return Session::load(folder / "cache", session.model(), [](const std::string&) { return AnyPress(); });
  };
  CHECK_FALSE(uses_flash(reloaded(prefilled(model, active_press("knorm"), 200))));
  const Model& hybrid = tiny("gemma3_text", at::kBFloat16).model();  // No press acts on its sliding layers.
  CHECK(counts_of_question(hybrid, reloaded(prefilled(hybrid, active_press("knorm"), 200)), 20).launches[flash] == 2);
}
