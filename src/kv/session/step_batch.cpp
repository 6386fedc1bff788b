#include "session/step_batch.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "ops/checks.hpp"

namespace kvpress::detail {
namespace {

Activations rows_of(const Activations& all, int64_t first, int64_t count) {
  if (!all.keys.defined() || count == all.keys.size(0)) return all;
  // narrow() would go through the dispatcher three times, for each sequence in each layer.
  const auto part = [&](const at::Tensor& rows) {
    if (!rows.defined()) return rows;
    at::DimVector sizes(rows.sizes());
    sizes[0] = count;
    return rows.as_strided(sizes, rows.strides(), rows.storage_offset() + first * rows.stride(0));
  };
  return {part(all.queries), part(all.keys), part(all.values), part(all.hidden_states), all.output_projection};
}

std::pair<at::Tensor, at::Tensor> read_together(std::vector<at::Tensor> outcomes, const at::Tensor& result) {
  if (outcomes.empty()) return {{}, result.defined() ? result.cpu() : result};
  const at::Device device = result.defined() ? result.device() : outcomes.back().device();
  for (at::Tensor& outcome : outcomes) outcome = upload(outcome, device);
  const at::Tensor joined = at::cat(outcomes);
  if (!result.defined()) return {joined.cpu(), result};
  const at::Tensor words = at::cat({joined.view(at::kFloat), result.reshape({-1})}).cpu();
  const int64_t split = 2 * joined.size(0);
  return {words.slice(0, 0, split).view(at::kLong), words.slice(0, split).view(result.sizes())};
}

}  // namespace

StepBatch::StepBatch(std::span<const Sequence> sequences) {
  int64_t count = 0;
  for (const auto& [state, intake] : sequences) count += intake.tokens;
  positions_ = at::empty({count}, at::kLong);
  members_.reserve(sequences.size());
  for (int64_t row = 0; const auto& [state, intake] : sequences) {
    const std::span own(positions_.data_ptr<int64_t>() + row, intake.tokens);
    std::iota(own.begin(), own.end(), state->cursor.tokens_seen);
    members_.push_back({state, intake, row, Change(state->cursor.status)});
    row += intake.tokens;
  }
}

void StepBatch::remember(std::span<const TokenId> ids) {
  if (std::ssize(ids) != rows()) fail("a step of {} tokens cannot remember {} ids", rows(), ids.size());
  for (const TokenId id : ids) {
    if (id < 0 || id > FedTokens::highest_token) fail("{} cannot be a token's id", id);
  }
  for (StepMember& member : members_) {
    const std::span own = ids.subspan(member.first_row, member.intake.tokens);
    member.ids.assign(own.begin(), own.end());
  }
}

void StepBatch::pad_to(int64_t count) { positions_ = at::constant_pad_nd(positions_, {0, count - rows()}); }

/// On the CPU, so that every device turns by the same angles.
Rope::Angles StepBatch::host_angles(int64_t layer) const {
  Rope::Angles all = model().layers[layer].rope.angles(positions_);
  for (const StepMember& member : members_) {
    if (!member.state->cursor.long_range && !member.needs_precise_angles) continue;
    const auto own = [&](const at::Tensor& by_row) { return by_row.narrow(0, member.first_row, member.intake.tokens); };
    const auto [cos, sin] =
        member.layer(layer).rope().angles(own(positions_).to(member.needs_precise_angles ? at::kDouble : at::kLong));
    own(all.cos).copy_(cos);
    own(all.sin).copy_(sin);
  }
  return all;
}

const Rope::Angles& StepBatch::angles(int64_t layer, std::vector<Rope::Angles>* memory) {
  const LayerInfo& info = model().layers.at(layer);
  for (const auto& [known, own] : angles_) {
    if (known->rope.frequencies().is_same(info.rope.frequencies()) && known->device == info.device) return own;
  }
  const Rope::Angles on_host = host_angles(layer);
  Rope::Angles there;
  if (memory != nullptr && angles_.size() < memory->size()) {
    there = (*memory)[angles_.size()];
    upload_into(there.cos, on_host.cos);
    upload_into(there.sin, on_host.sin);
  } else {
    there = {upload(on_host.cos, info.device), upload(on_host.sin, info.device)};
    if (memory != nullptr) memory->push_back(there);
  }
  angles_.reserve(model().layers.size());  // References that were handed out stay valid.
  return angles_.emplace_back(&info, std::move(there)).second;
}

void StepBatch::check(int64_t layer, const Activations& activations) const {
  const ModelInfo& info = model();
  const auto expect = [&](const at::Tensor& tensor, at::IntArrayRef shape, std::string_view what) {
    if (tensor.defined() && tensor.sizes() == shape) return;
    fail("layer {}: expected {} of [{}], but got {}", layer, what, fmt::join(shape, ", "), ops::describe(tensor));
  };
  const HeadShape own = info.shape_of(layer);
  expect(activations.queries, {rows(), own.query_heads, own.head_dim}, "queries");
  expect(activations.keys, {rows(), own.kv_heads, own.head_dim}, "keys");
  expect(activations.values, {rows(), own.kv_heads, own.head_dim}, "values");
  for (const StepMember& member : members_) {
    const Needs& needs = member.state->settings.traits.needs;
    if (needs.hidden_states > 0) expect(activations.hidden_states, {rows(), info.hidden_size}, "hidden states");
    if (needs.output_projection && !info.layers[layer].output_projection) {
      expect(activations.output_projection, {info.hidden_size, own.query_heads * own.head_dim}, "an output projection");
    }
  }
}

void StepBatch::warn(const std::string& message) const {
  for (const StepMember& member : members_) member.state->remarks.warn(message);
}

std::pair<at::Tensor, at::Tensor> StepBatch::read(std::vector<at::Tensor> outcomes, const at::Tensor& result) const {
  std::pair<at::Tensor, at::Tensor> on_host = read_together(std::move(outcomes), result);
  // Otherwise the read has waited. Whoever times a step must not leave its work to be charged to the next.
  if (!result.defined() || result.is_cpu()) members_[0].state->wait_for_devices();
  return on_host;
}

const Activations& BatchActivations::of(const StepMember& member) {
  if (by_member_.empty()) {
    // Each view is an allocation, for each sequence in each layer, and most steps of decoding only cache theirs.
    const Activations cached{.keys = all_.keys, .values = all_.values};
    for (const StepMember& each : members_)
      by_member_.push_back(rows_of(each.reads_activations() ? all_ : cached, each.first_row, each.intake.tokens));
  }
  return by_member_[&member - members_.data()];
}

}  // namespace kvpress::detail
