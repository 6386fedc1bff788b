#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "ops/checks.hpp"
#include "session/step_run.hpp"

namespace kvpress {
namespace {

using detail::fail;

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

Step::Run::Run(std::span<const Sequence> sequences, const detail::ExtraPass* extra) {
  if (sequences.empty()) fail("a step needs at least one sequence");
  if (extra != nullptr) extra_ = *extra;
  for (const Sequence& sequence : sequences) {
    if (sequence.tokens < 1) fail("a step must feed each sequence at least one token");
    if (extra_) continue;
    sequence.session->usable().check_room({sequence.tokens, sequence.phase});
    if (std::ranges::count(sequences, sequence.session, &Sequence::session) > 1)
      fail("a session cannot be in one step twice");
    if (sequence.session->model() != sequences[0].session->model()) fail("a step's sessions must share their model");
  }
  const detail::NoAutograd no_autograd;
  int64_t rows = 0;
  for (const auto& [session, count, phase] : sequences) {
    if (!extra_) session->state_->prepare({count, phase});
    rows += count;
  }
  positions_ = at::empty({rows}, at::kLong);
  members_.reserve(sequences.size());
  for (int64_t row = 0; const auto& [session, count, phase] : sequences) {
    const std::span own(positions_.data_ptr<int64_t>() + row, count);
    std::iota(own.begin(), own.end(), session->state_->cursor.tokens_seen);
    members_.push_back({session->state_, row, count, phase, detail::Change(session->state_->cursor.status)});
    row += count;
  }
}

/// On the CPU, so that every device turns by the same angles.
Rope::Angles Step::Run::host_angles(int64_t layer) const {
  Rope::Angles angles = model().layers[layer].rope.angles(positions_);
  for (const Member& member : members_) {
    // Renumbered keys let positions grow until float32 angles would be noise.
    const bool is_past_maximum = !extra_ && member.next_position() > model().max_positions;
    if (!member.state->cursor.long_range && !is_past_maximum) continue;
    const at::Tensor own = positions_.narrow(0, member.first_row, member.tokens);
    const auto [cos, sin] = member.layer(layer).rope().angles(is_past_maximum ? own.to(at::kDouble) : own);
    angles.cos.narrow(0, member.first_row, member.tokens).copy_(cos);
    angles.sin.narrow(0, member.first_row, member.tokens).copy_(sin);
  }
  return angles;
}

const Rope::Angles& Step::Run::angles(int64_t layer) {
  const LayerInfo& info = model().layers.at(layer);
  for (const auto& [known, angles] : angles_) {
    if (known->rope.frequencies().is_same(info.rope.frequencies()) && known->device == info.device) return angles;
  }
  const Rope::Angles on_host = host_angles(layer);
  Rope::Angles there;
  if (planned_ != nullptr && angles_.size() < planned_->angles.size()) {
    there = planned_->angles[angles_.size()];
    upload_into(there.cos, on_host.cos);
    upload_into(there.sin, on_host.sin);
  } else {
    there = {upload(on_host.cos, info.device), upload(on_host.sin, info.device)};
    if (planned_ != nullptr) planned_->angles.push_back(there);
  }
  angles_.reserve(model().layers.size());  // References that were handed out stay valid.
  return angles_.emplace_back(&info, std::move(there)).second;
}

void Step::Run::check(int64_t layer, const Activations& activations) const {
  const ModelInfo& info = model();
  if ((layer != next_layer_ && planned_ == nullptr) || layer >= std::ssize(info.layers)) {
    fail("a step takes each of {} layers once and in order, but got layer {} after {}", info.layers.size(), layer,
         next_layer_);
  }
  const auto expect = [&](const at::Tensor& tensor, at::IntArrayRef shape, std::string_view what) {
    if (tensor.defined() && tensor.sizes() == shape) return;
    fail("layer {}: expected {} of [{}], but got {}", layer, what, fmt::join(shape, ", "), ops::describe(tensor));
  };
  const HeadShape own = info.shape_of(layer);
  expect(activations.queries, {tokens(), own.query_heads, own.head_dim}, "queries");
  expect(activations.keys, {tokens(), own.kv_heads, own.head_dim}, "keys");
  expect(activations.values, {tokens(), own.kv_heads, own.head_dim}, "values");
  for (const Member& member : members_) {
    const Needs& needs = member.state->settings.traits.needs;
    if (needs.hidden_states > 0) expect(activations.hidden_states, {tokens(), info.hidden_size}, "hidden states");
    if (needs.output_projection && !info.layers[layer].output_projection) {
      expect(activations.output_projection, {info.hidden_size, own.query_heads * own.head_dim}, "an output projection");
    }
  }
}

Step::Run::ByMember Step::Run::by_member(const Activations& all) const {
  ByMember parts;
  // Each view is an allocation, for each sequence in each layer, and most steps of decoding only cache theirs.
  const Activations cached{.keys = all.keys, .values = all.values};
  for (const Member& member : members_) {
    const bool is_read = member.phase != Phase::generated || member.is_watched();
    parts.push_back(rows_of(is_read ? all : cached, member.first_row, member.tokens));
  }
  return parts;
}

at::Tensor Step::Run::run_layer(int64_t layer, const Activations& activations, const BeforeRope* before_rope,
                                bool attends) {
  check(layer, activations);
  const detail::NoAutograd no_autograd;
  ops::detail::HeadTransform transform;
  if (before_rope != nullptr) {
    transform = {.query_norm = before_rope->query_norm,
                 .key_norm = before_rope->key_norm,
                 .epsilon = before_rope->epsilon,
                 .cos = angles(layer).cos,
                 .sin = angles(layer).sin};
  }
  if (planned_ != nullptr) return attend_by_table(layer, activations, transform, attends);

  for (Member& member : members_) {
    if (!extra_ && member.tokens > 1) on_behalf_of(member, [&] { member.layer(layer).make_room(member.intake()); });
    if (extra_) member.cache(layer).refreeze();
    if (member.failure) member.state->discard_cache();
  }
  const ByMember parts = by_member(activations);
  at::Tensor output;
  if (fits_table(layer)) {
    output = attend_by_table(layer, activations, transform, attends);
  } else {
    if (before_rope != nullptr) ops::detail::prepare_heads(activations.queries, activations.keys, transform);
    output = attend_by_member(layer, activations, parts, attends);
  }
  if (extra_) {
    after_extra_pass(layer, activations);
  } else {
    for (size_t i = 0; i < parts.size(); ++i)
      members_[i].layer(layer).note_queries(members_[i].phase, parts[i].queries);
    press_layer(layer, parts);
  }
  ++next_layer_;
  return output;
}

void Step::Run::after_extra_pass(int64_t layer, const Activations& activations) {
  if (extra_->watch != nullptr) return (*extra_->watch)(layer, activations);
  const Member& member = members_[0];
  Session::State& state = *member.state;
  if (extra_->probe == nullptr) {
    // The press has yet to choose among the entries of its own layers.
    if (!member.layer(layer).is_pressed()) member.layer(layer).trim_to_window(member.intake());
    return;
  }
  if (member.layer(layer).is_pressed()) (*extra_->probe)(member.layer(layer).open(member.intake(), activations));
  state.layers[layer].cache.tail().drop_newest(member.tokens);
}

/// Reads the outcomes of the edits that only the device knows, together with `result`, which it returns.
at::Tensor Step::Run::settle_edits(const at::Tensor& result) {
  std::vector<std::pair<Member*, int64_t>> waiting;
  std::vector<at::Tensor> outcomes;
  for (Member& member : members_) {
    for (int64_t layer = 0; layer < std::ssize(model().layers); ++layer) {
      const std::vector<at::Tensor> pending = member.state->layers[layer].cache.tail().pending();
      if (!pending.empty()) waiting.emplace_back(&member, layer);
      outcomes.insert(outcomes.end(), pending.begin(), pending.end());
    }
  }
  const std::pair<at::Tensor, at::Tensor> on_host = read_together(std::move(outcomes), result);
  // Otherwise the read has waited. Whoever times a step must not leave its work to be charged to the next.
  if (!result.defined() || result.is_cpu()) members_[0].state->wait_for_devices();
  for (size_t i = 0, first = 0; i < waiting.size(); ++i) {
    Member& member = *waiting[i].first;
    const int64_t layer = waiting[i].second;
    const size_t size = 1 + member.layer(layer).heads();
    on_behalf_of(member, [&] {
      member.state->layers[layer].cache.tail().settle({on_host.first.const_data_ptr<int64_t>() + first, size});
      member.layer(layer).trim_to_window(member.intake());
    });
    first += size;
  }
  return on_host.second;
}

void Step::Run::remember(std::span<const TokenId> ids) {
  if (std::ssize(ids) != tokens()) fail("a step of {} tokens cannot remember {} ids", tokens(), ids.size());
  for (const TokenId id : ids) {
    if (id < 0 || id > detail::FedTokens::highest_token) fail("{} cannot be a token's id", id);
  }
  ids_.assign(ids.begin(), ids.end());
}

void Step::Run::commit(Member& member) {
  Session::State& state = *member.state;
  const bool was_protected = state.cursor.is_protecting();
  if (!ids_.empty())
    state.cursor.fed.add(std::span(ids_).subspan(member.first_row, member.tokens), member.phase, was_protected);
  if (!extra_ || extra_->probe == nullptr) state.cursor.tokens_seen += member.tokens;
  if (was_protected && !state.cursor.is_protecting()) state.seal(detail::Hold::fixed);
  if (!extra_ && !was_protected && member.phase == Phase::context && state.settings.traits.schedule.whole_context) {
    member.change.end_as(detail::Status::unpressed);
  } else {
    member.change.complete();
  }
}

Step::Outcome Step::Run::finish(const at::Tensor& result) {
  const int64_t layers = std::ssize(model().layers);
  if (next_layer_ > layers) fail("this step is already finished");
  if (next_layer_ < layers) fail("a step cannot finish after {} of {} layers", next_layer_, layers);
  if (result.defined()) ops::expect(result.scalar_type() == at::kFloat, "Step::finish", "a float32 result", result);
  ++next_layer_;

  const detail::NoAutograd no_autograd;
  Outcome outcome{settle_edits(result)};
  count_press_time();
  for (Member& member : members_) {
    on_behalf_of(member, [&] { commit(member); });
    if (member.failure) member.change.end_as(detail::Status::failed);
    outcome.failures.push_back(member.failure);
  }
  return outcome;
}

Step::Step(std::span<const Sequence> sequences) : run_(std::make_unique<Run>(sequences, nullptr)) {}

Step::Step(Session& session, int64_t tokens, Phase phase) : Step(std::array{Sequence{&session, tokens, phase}}) {}

Step::Step(Session& session, int64_t tokens, const detail::ExtraPass& pass)
    : Step(std::array{Sequence{&session, tokens, Phase::context}}, pass) {}

Step::Step(std::span<const Sequence> sequences, const detail::ExtraPass& pass)
    : run_(std::make_unique<Run>(sequences, &pass)) {}

Step::~Step() = default;

int64_t Step::tokens() const { return run_->tokens(); }
const at::Tensor& Step::positions() const { return run_->positions(); }
const Rope::Angles& Step::angles(int64_t layer) { return run_->angles(layer); }
void Step::remember(std::span<const TokenId> ids) { run_->remember(ids); }

at::Tensor Step::attend(int64_t layer, const Activations& activations, const std::optional<BeforeRope>& before_rope) {
  return run_->run_layer(layer, activations, before_rope ? &*before_rope : nullptr, /*attends=*/true);
}

void Step::observe(int64_t layer, const Activations& activations, const std::optional<BeforeRope>& before_rope) {
  run_->run_layer(layer, activations, before_rope ? &*before_rope : nullptr, /*attends=*/false);
}

Step::Outcome Step::finish_each(const at::Tensor& result) { return run_->finish(result); }

at::Tensor Step::finish(const at::Tensor& result) {
  const Outcome outcome = run_->finish(result);
  for (const std::exception_ptr& failure : outcome.failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return outcome.result;
}

}  // namespace kvpress
