// Each case has a process of its own, and most have a fault of the pretend GPU: see CMakeLists.txt.
#include <future>
#include <kvpress/ops/kernels.hpp>

#include "ops/dense_attention.hpp"
#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("threads may come to their first solve at once", "[alone][solvers]") {
  const Model& model = tiny().model();
  std::vector<std::future<Session>> threads;
  for (const char* const spec : {"compactor", "cap", "attention_matching(knorm)", "auto(shrink=8)"}) {
    threads.push_back(std::async(std::launch::async, [&model, spec] {
      const ops::KernelScope quick(ops::Kernels::reference);
      return prefilled(model, active_press(spec), 70);
    }));
  }
  for (std::future<Session>& thread : threads) CHECK_NOTHROW(thread.get());
}

TEST_CASE("a GPU that cannot load the kernels runs the twins, and says so", "[alone][too_old]") {
  const Model on_cpu = Model::load(tiny_model("qwen3"), {at::kFloat});
  for (const auto& [spec, cache] : std::vector<std::pair<std::string, std::optional<RowType>>>{
           {"adakv(snapkv)", std::nullopt}, {"none", RowType::int8}, {"filtering(knorm)", std::nullopt}}) {
    CAPTURE(spec);
    const auto answer = [&, spec = spec, cache = cache](const Model& model) {
      return continued(model, prefilled(model, spec == "none" ? AnyPress() : active_press(spec), 130, {cache}), 6);
    };
    const Generation got = answer(tiny().model());
    CHECK(got.tokens == answer(on_cpu).tokens);
    REQUIRE(got.session.warnings().size() == 1);
    CHECK_THAT(got.session.warnings()[0],
               Catch::Matchers::ContainsSubstring("cuda:0 cannot run kvpress's kernels (no kernel image"));
  }
  const Model& narrow = tiny("qwen3", at::kBFloat16).model();
  continued(narrow, prefilled(narrow, make_press("auto(shrink=8)"), 130), 3);
  CHECK(pretend_gpu::take_counts().flash_calls == 0);
}

TEST_CASE("flash attention takes over a long prefill where cuDNN fails, which is tried only once",
          "[alone][no_nvrtc]") {
  constexpr int64_t tokens = ops::least_cudnn_tokens;
  ModelInfo info = *tiny("qwen3", at::kBFloat16).model().info();
  info.layers.resize(1, info.layers[0]);
  info.query_heads = info.kv_heads = 1;
  info.max_positions = tokens;
  Session session(std::make_shared<const ModelInfo>(info));
  const at::Tensor rows = at::randn({tokens, 1, info.head_dim}).to(device(), at::kBFloat16);
  Step step(session, tokens, Phase::context);
  const at::Tensor got = step.attend(0, {rows, rows, rows});
  step.finish();
  REQUIRE(session.warnings().size() == 1);
  CHECK_THAT(session.warnings()[0], Catch::Matchers::ContainsSubstring("cuDNN's attention failed"));

  const ops::Segment head{0, tokens};
  const at::Tensor plane = rows.squeeze(1);
  const ops::CachedHeads cache{
      plane, plane, at::arange(tokens, at::kInt).to(device()), {&head, 1}, {RowType::bfloat16, info.head_dim}};
  CHECK_FALSE(ops::try_to_attend_densely(rows, cache, info.scale_of(0)).defined());
  pretend_gpu::Counts counts = pretend_gpu::take_counts();
  CHECK((counts.flash_calls == 1 && counts.launches["aten::scaled_dot_product_attention"] == 1));
  const ops::KernelScope twins(ops::Kernels::reference);
  const at::Tensor expected =
      ops::attention(rows.slice(0, -9), std::array{ops::AttentionSequence{cache, 9}}, {info.scale_of(0)});
  CHECK(relative_error(got.slice(0, -9).cpu(), expected.cpu()) < 0x1p-7);
}
