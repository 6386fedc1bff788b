#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "ops/checks.hpp"
#include "session/step_run.hpp"

namespace kvpress {
namespace {

using detail::fail;

void check_counts(std::span<const detail::StepBatch::Sequence> sequences) {
  if (sequences.empty()) fail("a step needs at least one sequence");
  for (const auto& [state, intake] : sequences) {
    if (intake.tokens < 1) fail("a step must feed each sequence at least one token");
  }
}

}  // namespace

Step::Step(std::span<const Sequence> sequences) {
  std::vector<detail::StepBatch::Sequence> all;
  for (const auto& [session, count, phase] : sequences) {
    session->usable();
    if (std::ranges::count(sequences, session, &Sequence::session) > 1) fail("a session cannot be in one step twice");
    if (session->model() != sequences[0].session->model()) fail("a step's sessions must share their model");
    all.emplace_back(session->state_, detail::Intake{count, phase});
  }
  check_counts(all);
  for (const auto& [state, intake] : all) state->check_room(intake);
  const detail::NoAutograd no_autograd;
  for (const auto& [state, intake] : all) state->prepare(intake);
  run_ = std::make_unique<Run>(all);
  run_->attention = std::make_unique<detail::TableAttention>(run_->batch);
  run_->stage = std::make_unique<detail::PressingStage>(run_->batch);
}

Step detail::StepAccess::watched(std::span<const StepBatch::Sequence> sequences, WatchingStage::Watch watch) {
  check_counts(sequences);
  const NoAutograd no_autograd;
  auto own = std::make_unique<Step::Run>(sequences);
  own->attention = std::make_unique<StepAttention>(own->batch);
  own->stage = std::make_unique<WatchingStage>(own->batch, std::move(watch));
  return Step(std::move(own));
}

Step::Step(Session& session, int64_t tokens, Phase phase) : Step(std::array{Sequence{&session, tokens, phase}}) {}
Step::Step(std::unique_ptr<Run> run) : run_(std::move(run)) {}
Step::~Step() = default;

int64_t Step::tokens() const { return run_->batch.rows(); }
const at::Tensor& Step::positions() const { return run_->batch.positions(); }
const Rope::Angles& Step::angles(int64_t layer) { return run_->batch.angles(layer); }
void Step::remember(std::span<const TokenId> ids) { run_->batch.remember(ids); }

at::Tensor Step::Run::run_layer(int64_t layer, const Activations& all, const std::optional<BeforeRope>& before_rope,
                                bool attends) {
  stage->check_turn(layer);
  batch.check(layer, all);
  const detail::NoAutograd no_autograd;
  ops::detail::HeadTransform transform;
  if (before_rope) {
    transform = {.query_norm = before_rope->query_norm,
                 .key_norm = before_rope->key_norm,
                 .epsilon = before_rope->epsilon,
                 .cos = batch.angles(layer).cos,
                 .sin = batch.angles(layer).sin};
  }
  detail::BatchActivations activations(batch, all);
  stage->before_attention(layer);
  at::Tensor output = attention->run(layer, activations, transform, attends);
  stage->after_attention(layer, activations);
  return output;
}

at::Tensor Step::attend(int64_t layer, const Activations& activations, const std::optional<BeforeRope>& before_rope) {
  return run_->run_layer(layer, activations, before_rope, /*attends=*/true);
}

void Step::observe(int64_t layer, const Activations& activations, const std::optional<BeforeRope>& before_rope) {
  run_->run_layer(layer, activations, before_rope, /*attends=*/false);
}

Step::Outcome Step::finish_each(const at::Tensor& result) {
  if (run_->is_finished) fail("this step is already finished");
  if (const int64_t done = run_->stage->layers_done(); done < run_->batch.layers())
    fail("a step cannot finish after {} of {} layers", done, run_->batch.layers());
  if (result.defined()) ops::expect(result.scalar_type() == at::kFloat, "Step::finish", "a float32 result", result);
  run_->is_finished = true;

  const detail::NoAutograd no_autograd;
  Outcome outcome{run_->stage->commit(result)};
  for (const detail::StepMember& member : run_->batch.members()) outcome.failures.push_back(member.failure);
  return outcome;
}

at::Tensor Step::finish(const at::Tensor& result) {
  const Outcome outcome = finish_each(result);
  for (const std::exception_ptr& failure : outcome.failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return outcome.result;
}

}  // namespace kvpress
