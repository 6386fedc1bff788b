#include <c10/util/ScopeExit.h>

#include <thread>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using pretend_gpu::GraphFault;
using pretend_gpu::take_counts;

namespace {

Model fresh_model() { return Model::load(tiny_model("qwen3"), {at::kFloat, {device()}}); }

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

/// Throws unless it runs in the mode that it was made in.
struct ModePress : Press<ModePress> {
  static constexpr std::string_view name = "mode";
  bool in_inference = c10::InferenceMode::is_enabled();
  Schedule schedule() const override { return {.context = false, .decoding = true}; }

  void after_attention(Layer& /*layer*/) const override {
    if (c10::InferenceMode::is_enabled() != in_inference) refuse("another mode");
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

TEST_CASE("a graph that cannot be recorded, or that differs, costs speed and gives a warning, but changes nothing") {
  const auto [fault, cause] = GENERATE(table<GraphFault, std::string>(
      {{GraphFault::refuses, "could not be recorded"}, {GraphFault::loses_first_launch, "gave other logits"}}));
  const Generation expected = continued(tiny().model(), prefilled(tiny().model(), {}, 10), 6);
  pretend_gpu::set_graph_fault(fault);
  const auto mend = c10::make_scope_exit([] { pretend_gpu::set_graph_fault(GraphFault::none); });
  const Model model = fresh_model();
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
  const Model model = fresh_model();
  std::array<std::vector<float>, 2> got;
  const auto answer = [&](size_t seed) { return continued(model, prefilled(model, ModePress(), 6), 8, seed).logprobs; };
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

TEST_CASE("a press that throws costs no graph") {
  const Model model = fresh_model();
  Session session(model.info());
  logits_of_steps(model, {&session, 1}, {1, 1});
  ModePress throwing;
  throwing.in_inference = true;
  Session doomed(model.info(), throwing);
  CHECK_THROWS_WITH(logits_of_steps(model, {&doomed, 1}, {1}), ContainsSubstring("another mode"));
  take_counts();
  logits_of_steps(model, {&session, 1}, {1});
  CHECK(take_counts().replays == 1);
}
