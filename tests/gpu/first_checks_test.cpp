// What scripts/gpu-check asks of a real GPU before all else. Its rehearsal runs them on the CPU.
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>

#include "ops/cascade.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/dense_attention.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

bool is_real_gpu() { return device().is_cuda() && !is_pretend_gpu(); }

/// Than cuDNN, in scaled_dot_product_attention.
void allow_other_back_ends(bool allowed) {
  at::globalContext().setSDPUseFlash(allowed);
  at::globalContext().setSDPUseMemEfficient(allowed);
  at::globalContext().setSDPUseMath(allowed);
}

}  // namespace

TEST_CASE("bfloat16 graphs give the bits of the plain step, without a warning", "[graphs]") {
  // With Qwen3-8B's widths, cuBLAS chooses the kernels and workspaces that it will in real use.
  const std::filesystem::path shape = is_real_gpu() ? source_dir() / "bench/shapes/qwen3-8b" : tiny_model("qwen3");
  json config = read_json(shape / "config.json");
  config.merge_patch({{"num_hidden_layers", 2}, {"layer_types", nullptr}});
  const TemporaryFolder folder;
  write_bytes(folder / "config.json", config.dump());
  const auto run = [&](bool cuda_graphs) {
    at::Generator random = at::globalContext().defaultGenerator(is_real_gpu() ? device() : at::Device(at::kCPU));
    random.set_current_seed(1);
    const Model model = Model::with_random_weights(folder.path(), {at::kBFloat16, {device()}, cuda_graphs});
    std::vector<Session> sessions;
    sessions.push_back(prefilled(model, make_press("auto(shrink=8)"), 200));
    sessions.push_back(prefilled(model, {}, 100, {RowType::int4}));
    sessions.push_back(prefilled(model, {}, 20));
    at::Tensor logits = logits_of_steps(model, sessions, {3, 3, 3, 3, 1, 1, 1, 1, 3});
    for (const Session& session : sessions) CHECK_THAT(session.warnings(), Catch::Matchers::IsEmpty());
    return logits;
  };
  CHECK(run(true).equal(run(false)));
}

TEST_CASE("a capture that fails leaves random numbers, kernels and the next capture working", "[graphs]") {
  if (!device().is_cuda()) SKIP("a CPU has no graphs");
  const std::unique_ptr<ops::GraphRecorder> recorder = ops::cuda::backend()->graph_recorder(device());
  const at::Tensor counter = at::zeros({8}, device()).add_(1);
  CHECK_THROWS(recorder->record([&] { counter.add_(1)[0].item<float>(); }));
  CHECK(at::rand({100}, device()).std().item<double>() > 0.1);
  const std::function<void()> graph = recorder->record([&] { counter.add_(1); });
  graph();
  graph();
  CHECK(counter[0].item<float>() == 3);
}

TEST_CASE("cuDNN's attention equals flash attention's", "[cudnn]") {
  constexpr int64_t heads = 8;
  constexpr int64_t dim = 128;
  const int64_t tokens = is_real_gpu() ? 32768 : 70;
  std::vector<ops::Segment> segments;
  for (int64_t h = 0; h < heads; ++h) segments.push_back({h * (tokens + 32), tokens});
  const auto random = [&](at::IntArrayRef shape) { return at::randn(shape, device()).to(at::kBFloat16); };
  const int64_t rows = segments.back().end();
  const ops::CachedHeads cache{random({rows, dim}),
                               random({rows, dim}),
                               at::arange(rows, at::kInt).to(device()),
                               segments,
                               {RowType::bfloat16, dim}};
  // As in a model, they lie among the keys and values of one product.
  const at::Tensor queries = random({tokens, 6 * heads, dim}).slice(1, 0, 4 * heads);
  const std::array sequence{ops::AttentionSequence{cache, tokens}};
  const ops::AttentionOptions options{2 / std::sqrt(dim)};

  // It throws where a model would go on with flash attention.
  if (is_real_gpu()) allow_other_back_ends(false);
  at::Tensor dense;
  CHECK_NOTHROW(dense = ops::attend_densely(queries, cache, options.scale).to(at::kFloat));
  allow_other_back_ends(true);
  REQUIRE(dense.defined());
  const at::Tensor other = device().is_cuda() ? ops::attend_in_cascade(queries, sequence, options)
                                              : ops::attention(queries.to(at::kFloat), sequence, options);
  CHECK(((dense - other).norm(2, 2) / dense.norm(2, 2)).max().item<double>() < 0x1p-6);
  if (!is_real_gpu()) return;
  const at::Tensor keys = random({1, heads, tokens, dim});
  const auto chosen = static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(queries.transpose(0, 1).unsqueeze(0), keys, keys, {}, 0, true, options.scale, true));
  if (chosen != at::SDPBackend::cudnn_attention) WARN("LibTorch does not choose cuDNN by itself on this GPU");
}
