#include <ATen/ATen.h>

#include <kvpress/ops/attention.hpp>

#include "core/no_autograd.hpp"
#include "ops/checks.hpp"
#include "ops/cuda/ops.hpp"
#include "ops/dense_attention.hpp"
#include "session/step_run.hpp"

namespace kvpress {
namespace {

std::vector<detail::StepBuffers::Alike> tables_for(const ModelInfo& model) {
  std::vector<detail::StepBuffers::Alike> all;
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const HeadShape shape = model.shape_of(layer);
    auto alike = std::ranges::find(all, shape, &detail::StepBuffers::Alike::shape);
    if (alike == all.end())
      alike = all.insert(alike, {shape, ops::gpu_ops_for(model.layers[0].device)->decode_table()});
    alike->layers.push_back(layer);
  }
  return all;
}

}  // namespace

bool Step::Run::fits_table(int64_t layer) const {
  const auto fits = [](const Member& member) { return member.tokens == 1; };
  return !extra_ && ops::gpu_ops_for(model().layers[layer].device) != nullptr &&
         model().shape_of(layer).head_dim <= ops::cuda::backend()->max_head_dim && std::ranges::all_of(members_, fits);
}

/// A window that hides nothing yet would only keep a GPU from its quickest kernels.
int64_t Step::Run::window_of(int64_t layer) const {
  const int64_t window = model().layers[layer].sliding_window;
  const auto outgrows = [&](const Member& member) { return member.next_position() > window; };
  return std::ranges::any_of(members_, outgrows) ? window : 0;
}

at::Tensor Step::Run::attend_by_member(int64_t layer, const Activations& all, const ByMember& parts, bool attends) {
  for (size_t i = 0; i < members_.size(); ++i)
    members_[i].cache(layer).tail().append(parts[i].keys, parts[i].values, members_[i].state->cursor.tokens_seen);
  if (!attends) return {};
  size_t most = 0;
  for (const Member& member : members_)
    most += member.cache(layer).sealed().size() + member.cache(layer).rounded().size();
  sealed_rows_.clear();
  sealed_rows_.reserve(most);  // The sequences point into it.
  c10::SmallVector<ops::AttentionSequence, 8> sequences;
  for (const Member& member : members_) {
    const size_t first = sealed_rows_.size();
    member.cache(layer).add_sealed_rows(sealed_rows_);
    sequences.push_back({member.cache(layer).tail().rows(), member.tokens, std::span(sealed_rows_).subspan(first)});
  }
  at::Tensor output = ops::attention(all.queries, sequences, {model().scale_of(layer), window_of(layer)});
  if (tokens() >= ops::least_cudnn_tokens && ops::has_cudnn_failed())
    warn("cuDNN's attention failed, perhaps for want of NVRTC, so long prefills go on without it, more slowly");
  sealed_rows_.clear();  // They hold planes that the window may be about to free.
  return output;
}

ops::DecodeTable::Shape Step::Run::table_shape(int64_t first_layer, int64_t layers) const {
  return {.device = members_[0].cache(first_layer).tail().device(),
          .layers = layers,
          .heads = model().shape_of(first_layer).kv_heads,
          .group = model().shape_of(first_layer).group_size(),
          .dim = model().shape_of(first_layer).head_dim};
}

void Step::Run::add_to_table(ops::DecodeTable& table, int64_t layer) {
  c10::SmallVector<ops::DecodingSequence, 8> sequences;
  for (const Member& member : members_) {
    detail::CachePart& tail = member.cache(layer).tail();
    tail.reserve(1);  // Only a member that has failed can lack the room by now.
    sequences.push_back({.tail = tail.rows(),
                         .sealed = &member.cache(layer).sealed_list(),
                         .columns = tail.planes().subspan(detail::CachePart::first_column),
                         .position = member.state->cursor.tokens_seen});
  }
  table.add_layer(sequences, window_of(layer));
}

at::Tensor Step::Run::attend_by_table(int64_t layer, const Activations& all,
                                      const ops::detail::HeadTransform& transform, bool attends) {
  ops::detail::check_heads_to_prepare(all.queries, all.keys, transform);
  const at::Device device = members_[0].cache(layer).tail().device();
  ops::expect(all.keys.device() == device, "append", "keys on the cache's device", all.keys);
  ops::expect(ops::is_heads(all.values) && all.values.device() == device, "append", "values like the keys", all.values);
  if (planned_ != nullptr) {
    auto& alike = *std::ranges::find(planned_->by_shape, model().shape_of(layer), &detail::StepBuffers::Alike::shape);
    const int64_t place = std::ranges::lower_bound(alike.layers, layer) - alike.layers.begin();
    alike.table->append(place, all.queries, all.keys, all.values, transform);
    if (!alike.attended.defined()) alike.attended = at::empty(all.queries.sizes(), all.queries.options());
    alike.table->attend(place, all.queries, model().scale_of(layer), alike.attended);
    return alike.attended;
  }

  if (!layer_table_) layer_table_ = ops::gpu_ops_for(device)->decode_table();
  layer_table_->start(table_shape(layer, 1));
  add_to_table(*layer_table_, layer);
  layer_table_->upload();
  layer_table_->append(0, all.queries, all.keys, all.values, transform);
  for (const Member& member : members_) member.cache(layer).tail().note_appended(1, member.state->cursor.tokens_seen);
  if (!attends) return {};
  at::Tensor output = at::empty(all.queries.sizes(), all.queries.options());
  layer_table_->attend(0, all.queries, model().scale_of(layer), output);
  return output;
}

bool Step::Run::can_plan() const {
  for (int64_t layer = 0; layer < std::ssize(model().layers); ++layer) {
    if (model().layers[layer].device != model().layers[0].device || !fits_table(layer)) return false;
  }
  return std::ranges::all_of(members_, [](const Member& member) { return member.phase == Phase::generated; });
}

bool Step::Run::plan(detail::StepBuffers& buffers, int64_t rows) {
  const detail::NoAutograd no_autograd;
  const int64_t layers = std::ssize(model().layers);
  positions_ = at::constant_pad_nd(positions_, {0, rows - tokens()});
  planned_ = &buffers;
  for (int64_t layer = 0; layer < layers; ++layer) angles(layer);
  if (buffers.by_shape.empty()) buffers.by_shape = tables_for(model());
  bool has_moved = false;
  for (const detail::StepBuffers::Alike& alike : buffers.by_shape) {
    alike.table->start(table_shape(alike.layers[0], std::ssize(alike.layers)));
    for (const int64_t layer : alike.layers) add_to_table(*alike.table, layer);
    has_moved = alike.table->upload() || has_moved;
  }
  return has_moved;
}

detail::WantedActivations Step::Run::wanted_activations() const {
  detail::WantedActivations wanted;
  for (const Member& member : members_) {
    if (!member.is_watched()) continue;
    wanted.heads = true;
    wanted.hidden_states =
        wanted.hidden_states || member.records() || member.state->settings.traits.needs.hidden_states > 0;
  }
  return wanted;
}

void Step::Run::catch_up(const std::function<Activations(int64_t)>& activations_of) {
  const detail::NoAutograd no_autograd;
  planned_ = nullptr;
  for (; next_layer_ < std::ssize(model().layers); ++next_layer_) {
    for (const Member& member : members_)
      member.cache(next_layer_).tail().note_appended(1, member.state->cursor.tokens_seen);
    press_layer(next_layer_, by_member(activations_of(next_layer_)));
  }
}

void Step::Run::warn(const std::string& message) const {
  for (const Member& member : members_) member.state->remarks.warn(message);
}

namespace detail {

bool PlannedStep::is_possible(const Step& step) { return step.run_->can_plan(); }

PlannedStep::PlannedStep(Step& step, StepBuffers& buffers, int64_t rows)
    : step_(step), has_new_buffers_(step.run_->plan(buffers, rows)) {}

WantedActivations PlannedStep::wanted_activations() const { return step_.run_->wanted_activations(); }

void PlannedStep::catch_up(const std::function<Activations(int64_t)>& activations_of) {
  step_.run_->catch_up(activations_of);
}

void PlannedStep::warn(const std::string& message) const { step_.run_->warn(message); }

}  // namespace detail
}  // namespace kvpress
