// The pretend GPU's clock runs ahead by what keep_busy() is told, so nothing here depends on the machine's speed.
#include <kvpress/session/contract.hpp>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr double hour = 3600;

/// Queues an hour of work in each layer, and waits for none of it.
struct SlowPress : Press<SlowPress> {
  static constexpr std::string_view name = "slow";
  Schedule schedule() const override { return {.decoding = true}; }
  void after_attention(Layer& /*layer*/) const override { pretend_gpu::keep_busy(hour); }
};

double press_hours(const Session& session) { return std::floor(session.compress_seconds() / hour); }

}  // namespace

TEST_CASE("a press is charged its own work on the device, and not the model's") {
  ModelInfo info = contract_model();
  for (LayerInfo& layer : info.layers) layer.device = device();
  Session session(std::make_shared<const ModelInfo>(info), SlowPress());
  const auto feed = [&](Phase phase) {
    Step step(session, 1, phase);
    at::Tensor output;
    for (int64_t layer = 0; layer < 3; ++layer) {
      pretend_gpu::keep_busy(100 * hour);
      const at::Tensor heads = at::ones({1, 4, 32}, device());
      output = step.attend(layer, {heads, heads.slice(1, 2), heads.slice(1, 2)});
    }
    step.finish(phase == Phase::context ? at::Tensor() : output);
  };
  feed(Phase::context);
  CHECK(press_hours(session) == 3);
  pretend_gpu::take_counts();
  feed(Phase::generated);
  CHECK(press_hours(session) == 6);
  CHECK(pretend_gpu::total(pretend_gpu::take_counts().syncs) == 1);

  const Session recorded = prefilled(tiny().model(), {}, 20, {.record = Needs{}});
  CHECK(press_hours(recorded.fork_with(SlowPress())) == 3);
}

TEST_CASE("the sequences of a batch share the time of their presses, and one without a press gets none") {
  const Model& model = tiny().model();
  std::array sessions{Session(model.info()), Session(model.info(), SlowPress()), Session(model.info(), SlowPress())};
  const std::vector<TokenId> token = random_tokens(1);
  std::vector<Model::Feed> batch;
  for (Session& session : sessions) batch.push_back({&session, token, Phase::generated});
  model.forward(batch);
  CHECK(sessions[0].compress_seconds() == 0);
  CHECK((sessions[1].compress_seconds() > 0 && sessions[2].compress_seconds() > 0));
  CHECK(std::floor((sessions[1].compress_seconds() + sessions[2].compress_seconds()) / hour) == 6);
}

TEST_CASE("a prefill leaves no work to be charged to decoding, with any press or none") {
  const Model& model = tiny().model();
  std::map<std::string, std::string> specs = sample_specs();
  specs["none"] = "none";
  for (const auto& [name, spec] : specs) {
    CAPTURE(spec);
    Session session = prefilled(model, name == "none" ? AnyPress() : active_press(spec), 40);
    CHECK(pretend_gpu::is_idle());
    model.forward(session, random_tokens(2), Phase::question, Logits::none);
    CHECK(pretend_gpu::is_idle());
  }
}
