#include <c10/util/ScopeExit.h>

#include <thread>

#include "pretend_gpu/decoding.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using pretend_gpu::GraphFault;
using pretend_gpu::take_counts;

namespace {

Model fresh_model(const std::string& family, at::Device where, bool cuda_graphs = true) {
  return Model::load(tiny_model(family), {.dtype = at::kFloat, .devices = {where}, .cuda_graphs = cuda_graphs});
}

/// Keeps views of its activations, which it may, and checks in each step that the last one's are unchanged.
struct HoardingPress : Press<HoardingPress> {
  static constexpr std::string_view name = "hoarding";
  Schedule schedule() const override { return {.context = false, .decoding = true}; }
  Needs needs() const override { return {.queries = 1, .hidden_states = 1}; }

  void after_attention(Layer& layer) const override {
    const Activations& now = layer.activations();
    for (const auto& [what, view] :
         std::map<std::string, at::Tensor>{{"queries", now.queries}, {"hidden", now.hidden_states}}) {
      const at::Tensor earlier = layer.state().tensor(what);
      if (earlier.defined() && !earlier.equal(layer.state().tensor(what + " copy"))) refuse("overwritten");
      layer.state().set(what, view);
      layer.state().set(what + " copy", view.clone());
    }
  }
};

}  // namespace

TEST_CASE("a capture runs nothing, and a replay runs it all over the memory as it is then") {
  const at::Tensor numbers = at::ones({3}, device());
  take_counts();
  const std::function<void()> replay = pretend_gpu::record_graph(device(), [&] { numbers.mul_(2).add_(1); });
  CHECK(take_counts().launches.empty());
  CHECK(numbers.sum().item<float>() == 3);
  replay();
  numbers.neg_();
  replay();
  CHECK(numbers.sum().item<float>() == -15);
  CHECK(take_counts().replays == 2);
}

TEST_CASE("a capture refuses waits, the host's memory and allocations") {
  const at::Tensor there = at::ones({3}, device());
  const at::Tensor here = at::ones({3});
  const auto refuses = [&](const std::function<void()>& work, const char* cause) {
    CHECK_THROWS_WITH(pretend_gpu::record_graph(device(), work), ContainsSubstring(cause));
  };
  refuses([&] { there[0].item<float>(); }, "a wait");
  refuses([&] { there.equal(there); }, "a wait");
  refuses([&] { c10::Stream(c10::Stream::DEFAULT, device()).synchronize(); }, "a wait");
  refuses([&] { there.copy_(here, /*non_blocking=*/true); }, "the host");
  refuses([&] { here.copy_(there, /*non_blocking=*/true); }, "the host");
  refuses([&] { there.neg(); }, "an allocation");
  refuses([&] { at::empty_like(there); }, "an allocation");
  CHECK(there.sum().item<float>() == 3);
}

TEST_CASE("graphs give the eager step's bits and the CPU's results, as the batch changes and caches move") {
  const auto [family, type] = GENERATE(table<std::string, std::optional<RowType>>(
      {{"qwen3", RowType::int8}, {"gemma3_text", std::nullopt}, {"phi3", RowType::float16}}));
  CAPTURE(family);
  // The last sequence has many parts, so its table outgrows the memory of the first. Tails fill up after 33 steps.
  std::vector<int64_t> sizes{3, 3, 3, 4, 4, 4, 2, 2, 2};
  sizes.resize(38, 1);
  const auto run = [&, family = family, type = type](at::Device where, bool cuda_graphs) {
    const Model model = fresh_model(family, where, cuda_graphs);
    std::vector<Session> sessions;
    for (const int64_t tokens : {70, 3, 1}) sessions.push_back(prefilled(model, {}, tokens, {type}));
    Session& pieced = sessions.emplace_back(model.info());
    for (int part = 0; part < 24; ++part) {
      model.prefill(pieced, random_tokens(1, part), {.protect = part % 2 == 0});
      pieced.seal();
    }
    at::Tensor logits = logits_of_steps(model, sessions, sizes);
    CHECK(sessions[0].warnings().empty());
    return logits;
  };
  take_counts();
  const at::Tensor replayed = run(device(), true);
  CHECK(take_counts().replays >= std::ssize(sizes) - 6);
  CHECK(replayed.equal(run(device(), false)));
  CHECK(take_counts().replays == 0);
  CHECK(max_difference(replayed, run(at::kCPU, false)) < (type ? 0.05 : 2e-3));
}

TEST_CASE("a graph that cannot be recorded, or that differs, costs speed and gives a warning, but changes nothing") {
  const auto [fault, cause] = GENERATE(table<GraphFault, std::string>(
      {{GraphFault::refuses, "could not be recorded"}, {GraphFault::loses_first_launch, "gave other logits"}}));
  const Generation expected = continued(tiny().model(), prefilled(tiny().model(), {}, 10), 6);
  pretend_gpu::set_graph_fault(fault);
  const auto mend = c10::make_scope_exit([] { pretend_gpu::set_graph_fault(GraphFault::none); });
  const Model model = fresh_model("qwen3", device());
  for (int answer = 0; answer < 2; ++answer) {
    take_counts();
    const Generation got = continued(model, prefilled(model, {}, 10), 6);
    CHECK(take_counts().replays <= 1 - answer);
    CHECK(got.logprobs == expected.logprobs);
    REQUIRE(got.session.warnings().size() == 1);
    CHECK_THAT(got.session.warnings()[0], ContainsSubstring(cause));
  }
}

TEST_CASE("a later step overwrites neither the logits that a caller has nor the activations that a press has") {
  const Model& model = tiny().model();
  Session session = prefilled(model, HoardingPress(), 4);
  const at::Tensor first = logits_of_steps(model, {&session, 1}, {1});
  const at::Tensor copy = first.clone();
  CHECK_NOTHROW(logits_of_steps(model, {&session, 1}, {1, 1, 1}));
  CHECK(first.equal(copy));
}

TEST_CASE("threads decode with one model at the same time, in or out of inference mode") {
  const Model model = fresh_model("qwen3", device());
  std::array<std::vector<float>, 2> got;
  const auto answer = [&](size_t seed) { return continued(model, prefilled(model, {}, 6), 8, seed).logprobs; };
  {
    const std::jthread other([&] {
      const c10::InferenceMode inference;
      got[0] = answer(0);
    });
    got[1] = answer(1);
  }
  CHECK(got[0] == answer(0));
  CHECK(got[1] == answer(1));
}
