#include <ATen/ATen.h>

#include <kvpress/ops/attention.hpp>
#include <kvpress/session/step.hpp>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "ops/checks.hpp"
#include "session/state.hpp"

namespace kvpress {
namespace {

using detail::fail;
using Mode = Session::State::Mode;

Activations rows_of(const Activations& all, int64_t first, int64_t count) {
  if (count == all.keys.size(0)) return all;
  const auto part = [&](const at::Tensor& rows) { return rows.defined() ? rows.narrow(0, first, count) : rows; };
  return {part(all.queries), part(all.keys), part(all.values), part(all.hidden_states), all.output_projection};
}

/// Brings the int64 `outcomes` and the float32 `result` to the CPU in one transfer.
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

Step::Step(std::span<const Sequence> sequences) { begin(sequences); }

Step::Step(Session& session, int64_t tokens, Phase phase) {
  const Sequence only{&session, tokens, phase};
  begin({&only, 1});
}

void Step::begin(std::span<const Sequence> sequences) {
  if (sequences.empty()) fail("a step needs at least one sequence");
  for (const auto& [session, tokens, phase] : sequences) {
    Session::State* const state = &session->usable();
    if (tokens < 1) fail("a step must feed each sequence at least one token");
    if (std::ranges::count(members_, state, &Member::state) > 0) fail("a session cannot be in one step twice");
    if (!members_.empty() && state->model != members_[0].state->model) fail("a step's sessions must share their model");
    state->check_room(tokens, phase);
    members_.push_back({state, tokens_, tokens, phase});
    tokens_ += tokens;
  }
  positions_ = at::empty({tokens_}, at::kLong);
  const detail::NoAutograd no_autograd;
  for (const Member& member : members_) {
    member.state->in_step = true;
    member.state->expect_length(member.state->tokens_seen + member.tokens);
    int64_t* const first = positions_.data_ptr<int64_t>() + member.first_row;
    std::iota(first, first + member.tokens, member.state->tokens_seen);
  }
}

const Rope::Angles& Step::angles(int64_t layer) {
  const ModelInfo& model = *members_[0].state->model;
  const LayerInfo& info = model.layers.at(layer);
  for (const auto& [known, angles] : angles_) {
    if (known->rope.frequencies().is_same(info.rope.frequencies()) && known->device == info.device) return angles;
  }
  // On the CPU, so that every device turns by the same angles.
  Rope::Angles angles = info.rope.angles(positions_);
  for (const Member& member : members_) {
    if (!member.state->long_range) continue;
    const auto [cos, sin] = model.long_rope->rope.angles(positions_.narrow(0, member.first_row, member.tokens));
    angles.cos.narrow(0, member.first_row, member.tokens).copy_(cos);
    angles.sin.narrow(0, member.first_row, member.tokens).copy_(sin);
  }
  angles_.reserve(model.layers.size());  // References that were handed out stay valid.
  angles_.emplace_back(&info, Rope::Angles{upload(angles.cos, info.device), upload(angles.sin, info.device)});
  return angles_.back().second;
}

void Step::check(int64_t layer, const Activations& activations) const {
  const ModelInfo& model = *members_[0].state->model;
  if (layer != next_layer_ || layer >= std::ssize(model.layers)) {
    fail("a step takes each of {} layers once and in order, but got layer {} after {}", model.layers.size(), layer,
         next_layer_);
  }
  const auto expect = [&](const at::Tensor& tensor, at::IntArrayRef shape, std::string_view what) {
    if (tensor.defined() && tensor.sizes() == shape) return;
    fail("layer {}: expected {} of [{}], but got {}", layer, what, fmt::join(shape, ", "), ops::describe(tensor));
  };
  expect(activations.queries, {tokens_, model.query_heads, model.head_dim}, "queries");
  expect(activations.keys, {tokens_, model.kv_heads, model.head_dim}, "keys");
  expect(activations.values, {tokens_, model.kv_heads, model.head_dim}, "values");
  for (const Member& member : members_) {
    const Needs& needs = member.state->needs;
    if (needs.hidden_states > 0) expect(activations.hidden_states, {tokens_, model.hidden_size}, "hidden states");
    if (needs.output_projection) {
      expect(activations.output_projection, {model.hidden_size, model.query_heads * model.head_dim},
             "an output projection");
    }
  }
}

at::Tensor Step::run_layer(int64_t layer, const Activations& activations, bool with_attention) {
  check(layer, activations);
  const detail::NoAutograd no_autograd;
  c10::SmallVector<Activations, 8> parts;
  c10::SmallVector<ops::AttentionSequence, 8> sequences;
  for (const Member& member : members_) {
    parts.push_back(rows_of(activations, member.first_row, member.tokens));
    detail::LayerCache& cache = member.state->layers[layer].cache;
    cache.append(parts.back().keys, parts.back().values, member.state->tokens_seen);
    sequences.push_back({cache.rows(), member.tokens});
    // A loaded cache does not know this.
    if (!member.state->is_pressed(layer)) sequences.back().cache.consecutive = true;
  }
  const ModelInfo& model = *members_[0].state->model;
  at::Tensor output;
  if (with_attention) {
    // A window that hides nothing yet would only keep a GPU from its quickest kernels.
    const int64_t window = model.layers[layer].sliding_window;
    const auto outgrows = [&](const Member& member) { return member.state->tokens_seen + member.tokens > window; };
    output = ops::attention(activations.queries, sequences,
                            {model.scale(), std::ranges::any_of(members_, outgrows) ? window : 0});
  }
  sequences.clear();  // They hold the old planes, which eviction is about to free.

  press_layer(layer, {parts.data(), parts.size()});
  ++next_layer_;
  return output;
}

void Step::press_layer(int64_t layer, std::span<const Activations> by_member) {
  const auto is_pressed = [&](const Member& member) { return member.state->presses(layer, member.phase); };
  const bool any_pressed = std::ranges::any_of(members_, is_pressed);
  detail::DeviceStopwatch& batch_watch = members_[0].state->press_watches[layer];
  if (any_pressed) batch_watch.start();
  for (size_t i = 0; i < members_.size(); ++i) {
    Member& member = members_[i];
    const detail::Stopwatch watch;
    member.state->after_attention(layer, member.state->tokens_seen + member.tokens, member.phase, by_member[i]);
    if (is_pressed(member)) member.press_seconds += watch.seconds();
    member.state->count_bytes(layer);
  }
  if (any_pressed) batch_watch.stop();
}

/// Timing each sequence on a GPU would cost more than many presses do, so they share the batch's time as on the host.
void Step::count_press_time() {
  const double on_devices = members_[0].state->take_press_seconds();
  double on_host = 0;
  for (const Member& member : members_) on_host += member.press_seconds;
  if (on_host == 0) return;
  for (const Member& member : members_) member.state->compress_seconds += on_devices * member.press_seconds / on_host;
}

at::Tensor Step::attend(int64_t layer, const Activations& activations) { return run_layer(layer, activations, true); }

void Step::observe(int64_t layer, const Activations& activations) { run_layer(layer, activations, false); }

at::Tensor Step::finish(const at::Tensor& result) {
  const int64_t layers = std::ssize(members_[0].state->layers);
  if (next_layer_ > layers) fail("this step is already finished");
  if (next_layer_ < layers) fail("a step cannot finish after {} of {} layers", next_layer_, layers);
  if (result.defined()) ops::expect(result.scalar_type() == at::kFloat, "Step::finish", "a float32 result", result);
  ++next_layer_;

  const detail::NoAutograd no_autograd;
  std::vector<std::pair<const Member*, int64_t>> waiting;
  std::vector<at::Tensor> outcomes;
  for (const Member& member : members_) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      const std::vector<at::Tensor> pending = member.state->layers[layer].cache.pending();
      if (!pending.empty()) waiting.emplace_back(&member, layer);
      outcomes.insert(outcomes.end(), pending.begin(), pending.end());
    }
  }
  const auto [numbers, host_result] = read_together(std::move(outcomes), result);
  // Otherwise the read has waited. Whoever times a step must not leave its work to be charged to the next.
  if (!result.defined() || result.is_cpu()) members_[0].state->wait_for_devices();
  const size_t each = 1 + members_[0].state->model->kv_heads;
  for (size_t i = 0; i < waiting.size(); ++i) {
    const auto [member, layer] = waiting[i];
    Session::State& state = *member->state;
    state.layers[layer].cache.settle({numbers.const_data_ptr<int64_t>() + i * each, each});
    state.trim_to_window(layer, state.tokens_seen + member->tokens, member->phase);
    state.count_bytes(layer);
  }
  count_press_time();
  for (const Member& member : members_) {
    Session::State& state = *member.state;
    if (state.mode != Mode::probing) state.tokens_seen += member.tokens;
    if (member.phase == Phase::context && state.schedule.whole_context) state.context_unfinished = true;
    state.in_step = false;
  }
  return host_result;
}

}  // namespace kvpress
