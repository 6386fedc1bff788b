#include "session/planned_step.hpp"
#include "support/mixed_model.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("a batch's table serves layers that differ, planned or not") {
  const MixedModel model(GENERATE(0, 12));
  const char* const spec = GENERATE("none", "filtering(knorm)");
  CAPTURE(spec);
  Session context(model.info, make_press(spec));
  model.prefill(context, 20);
  std::array planned{context.fork(), context.fork()};
  std::array unplanned{context.fork(), context.fork()};
  const auto batch_of = [](std::array<Session, 2>& both) {
    return std::array{Step::Sequence{&both[0], 1, Phase::generated}, Step::Sequence{&both[1], 1, Phase::generated}};
  };

  kvpress::detail::StepBuffers buffers;
  for (int64_t position = 20; position < 24; ++position) {
    // A step of two tokens takes no table. Its first row has the same entries before it.
    Session alone = unplanned[0].fork();
    const at::Tensor expected = model.feed(alone, 2, Phase::question)[0];

    Step plain(batch_of(unplanned));
    const at::Tensor outputs = plain.finish(model.run(plain));
    CHECK(max_difference(outputs[0], expected) < 2e-5);

    Step step(batch_of(planned));
    REQUIRE(kvpress::detail::PlannedStep::is_possible(step));
    kvpress::detail::PlannedStep plan(step, buffers, 2);
    const at::Tensor result = model.run(step);
    plan.catch_up([&](int64_t layer) { return model.activations(layer, position, 2); });
    CHECK(step.finish(result).equal(outputs));
  }
  CHECK(buffers.by_shape.size() == 2);
  CHECK(planned[1].kept() == unplanned[1].kept());
}
