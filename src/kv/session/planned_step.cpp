#include "session/planned_step.hpp"

#include <ATen/ATen.h>

#include "core/no_autograd.hpp"
#include "ops/gpu_ops.hpp"
#include "session/step_run.hpp"

namespace kvpress::detail {
namespace {

std::vector<StepBuffers::Alike> tables_for(const ModelInfo& model) {
  std::vector<StepBuffers::Alike> all;
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const HeadShape shape = model.shape_of(layer);
    auto alike = std::ranges::find(all, shape, &StepBuffers::Alike::shape);
    if (alike == all.end())
      alike = all.insert(alike, {shape, ops::gpu_ops_for(model.layers[0].device)->decode_table()});
    alike->layers.push_back(layer);
  }
  return all;
}

/// Follows tables that were filled for all layers before the pass, and does nothing else on the host.
class PlannedAttention final : public TableAttention {
 public:
  PlannedAttention(StepBatch& batch, StepBuffers& buffers) : TableAttention(batch), buffers_(buffers) {}

  /// Returns whether a table has moved to new memory.
  bool plan() {
    for (int64_t layer = 0; layer < batch_.layers(); ++layer) batch_.angles(layer, &buffers_.angles);
    if (buffers_.by_shape.empty()) buffers_.by_shape = tables_for(batch_.model());
    bool has_moved = false;
    for (const StepBuffers::Alike& alike : buffers_.by_shape) has_moved = fill(*alike.table, alike.layers) || has_moved;
    return has_moved;
  }

  at::Tensor run(int64_t layer, BatchActivations& activations, const ops::detail::HeadTransform& transform,
                 bool /*attends*/) override {
    const Activations& all = activations.all();
    check(layer, all, transform);
    auto& alike = *std::ranges::find(buffers_.by_shape, batch_.model().shape_of(layer), &StepBuffers::Alike::shape);
    const int64_t place = std::ranges::lower_bound(alike.layers, layer) - alike.layers.begin();
    alike.table->append(place, all.queries, all.keys, all.values, transform);
    if (!alike.attended.defined()) alike.attended = at::empty(all.queries.sizes(), all.queries.options());
    alike.table->attend(place, all.queries, batch_.model().scale_of(layer), alike.attended);
    return alike.attended;
  }

 private:
  StepBuffers& buffers_;
};

}  // namespace

bool PlannedStep::is_possible(const Step& step) {
  const StepBatch& batch = StepAccess::run(step).batch;
  const std::vector<LayerInfo>& layers = batch.model().layers;
  for (int64_t layer = 0; layer < batch.layers(); ++layer) {
    if (layers[layer].device != layers[0].device || !TableAttention::serves(batch, layer)) return false;
  }
  const auto generates = [](const StepMember& member) { return member.intake.phase == Phase::generated; };
  return std::ranges::all_of(batch.members(), generates);
}

PlannedStep::PlannedStep(Step& step, StepBuffers& buffers, int64_t rows) : batch_(StepAccess::run(step).batch) {
  const NoAutograd no_autograd;
  batch_.pad_to(rows);
  auto attention = std::make_unique<PlannedAttention>(batch_, buffers);
  has_new_buffers_ = attention->plan();
  auto stage = std::make_unique<DeferringStage>(batch_);
  stage_ = stage.get();
  StepAccess::run(step).attention = std::move(attention);
  StepAccess::run(step).stage = std::move(stage);
}

WantedActivations PlannedStep::wanted_activations() const {
  WantedActivations wanted;
  for (const StepMember& member : batch_.members()) {
    if (!member.reads_activations()) continue;
    wanted.heads = true;
    wanted.hidden_states =
        wanted.hidden_states || member.records() || member.state->settings.traits.needs.hidden_states > 0;
  }
  return wanted;
}

void PlannedStep::catch_up(const std::function<Activations(int64_t)>& activations_of) {
  const NoAutograd no_autograd;
  for (int64_t layer = stage_->layers_done(); layer < batch_.layers(); ++layer) {
    note_table_appended(batch_, layer);
    stage_->catch_up(activations_of(layer));
  }
}

void PlannedStep::warn(const std::string& message) const { batch_.warn(message); }

}  // namespace kvpress::detail
