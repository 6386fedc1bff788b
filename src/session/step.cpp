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

class Step::Run {
 public:
  Run(std::span<const Sequence> sequences, const detail::ExtraPass* extra);

  int64_t tokens() const { return positions_.size(0); }
  const at::Tensor& positions() const { return positions_; }
  const Rope::Angles& angles(int64_t layer);
  at::Tensor run_layer(int64_t layer, const Activations& activations, bool with_attention);
  Outcome finish(const at::Tensor& result);

 private:
  struct Member {
    std::shared_ptr<Session::State> state;
    int64_t first_row;
    int64_t tokens;
    Phase phase;
    detail::Change change;
    std::exception_ptr failure;
    double press_seconds = 0;  ///< On the host's clock

    int64_t next_position() const { return state->tokens_seen + tokens; }
  };

  const ModelInfo& model() const { return *members_[0].state->model; }
  void check(int64_t layer, const Activations& activations) const;
  at::Tensor attend(int64_t layer, const at::Tensor& queries);
  void press_layer(int64_t layer, std::span<const Activations> by_member);
  void after_extra_pass(int64_t layer, const Activations& activations);
  at::Tensor settle_edits(const at::Tensor& result);
  void count_press_time();
  void commit(Member& member);
  /// If `work` throws, the member fails. Its tokens then attend to each other alone, which keeps the batch's rows in
  /// place.
  void on_behalf_of(Member& member, const auto& work);

  std::vector<Member> members_;
  std::optional<detail::ExtraPass> extra_;
  int64_t next_layer_ = 0;
  at::Tensor positions_;
  std::vector<std::pair<const LayerInfo*, Rope::Angles>> angles_;
  std::vector<ops::CachedHeads> sealed_rows_;  ///< All members', during one layer's attention
};

Step::Run::Run(std::span<const Sequence> sequences, const detail::ExtraPass* extra) {
  if (sequences.empty()) fail("a step needs at least one sequence");
  if (extra != nullptr) extra_ = *extra;
  for (const Sequence& sequence : sequences) {
    if (sequence.tokens < 1) fail("a step must feed each sequence at least one token");
    if (extra_) continue;
    sequence.session->usable().check_room(sequence.tokens, sequence.phase);
    if (std::ranges::count(sequences, sequence.session, &Sequence::session) > 1)
      fail("a session cannot be in one step twice");
    if (sequence.session->model() != sequences[0].session->model()) fail("a step's sessions must share their model");
  }
  const detail::NoAutograd no_autograd;
  int64_t rows = 0;
  for (const auto& [session, count, phase] : sequences) {
    if (!extra_) session->state_->prepare(count, phase);
    rows += count;
  }
  positions_ = at::empty({rows}, at::kLong);
  members_.reserve(sequences.size());
  for (int64_t row = 0; const auto& [session, count, phase] : sequences) {
    const std::span own(positions_.data_ptr<int64_t>() + row, count);
    std::iota(own.begin(), own.end(), session->state_->tokens_seen);
    members_.push_back({session->state_, row, count, phase, detail::Change(session->state_->status)});
    row += count;
  }
}

void Step::Run::on_behalf_of(Member& member, const auto& work) {
  if (member.failure) return;
  try {
    work();
  } catch (...) {
    if (members_.size() == 1) throw;
    member.failure = std::current_exception();
  }
}

const Rope::Angles& Step::Run::angles(int64_t layer) {
  const LayerInfo& info = model().layers.at(layer);
  for (const auto& [known, angles] : angles_) {
    if (known->rope.frequencies().is_same(info.rope.frequencies()) && known->device == info.device) return angles;
  }
  // On the CPU, so that every device turns by the same angles.
  Rope::Angles angles = info.rope.angles(positions_);
  for (const Member& member : members_) {
    // Renumbered keys let positions grow until float32 angles would be noise.
    const bool is_past_maximum = !extra_ && member.next_position() > model().max_positions;
    if (!member.state->long_range && !is_past_maximum) continue;
    const at::Tensor own = positions_.narrow(0, member.first_row, member.tokens);
    const auto [cos, sin] = member.state->rope(layer).angles(is_past_maximum ? own.to(at::kDouble) : own);
    angles.cos.narrow(0, member.first_row, member.tokens).copy_(cos);
    angles.sin.narrow(0, member.first_row, member.tokens).copy_(sin);
  }
  angles_.reserve(model().layers.size());  // References that were handed out stay valid.
  angles_.emplace_back(&info, Rope::Angles{upload(angles.cos, info.device), upload(angles.sin, info.device)});
  return angles_.back().second;
}

void Step::Run::check(int64_t layer, const Activations& activations) const {
  const ModelInfo& info = model();
  if (layer != next_layer_ || layer >= std::ssize(info.layers)) {
    fail("a step takes each of {} layers once and in order, but got layer {} after {}", info.layers.size(), layer,
         next_layer_);
  }
  const auto expect = [&](const at::Tensor& tensor, at::IntArrayRef shape, std::string_view what) {
    if (tensor.defined() && tensor.sizes() == shape) return;
    fail("layer {}: expected {} of [{}], but got {}", layer, what, fmt::join(shape, ", "), ops::describe(tensor));
  };
  expect(activations.queries, {tokens(), info.query_heads, info.head_dim}, "queries");
  expect(activations.keys, {tokens(), info.kv_heads, info.head_dim}, "keys");
  expect(activations.values, {tokens(), info.kv_heads, info.head_dim}, "values");
  for (const Member& member : members_) {
    const Needs& needs = member.state->traits.needs;
    if (needs.hidden_states > 0) expect(activations.hidden_states, {tokens(), info.hidden_size}, "hidden states");
    if (needs.output_projection) {
      expect(activations.output_projection, {info.hidden_size, info.query_heads * info.head_dim},
             "an output projection");
    }
  }
}

at::Tensor Step::Run::run_layer(int64_t layer, const Activations& activations, bool with_attention) {
  check(layer, activations);
  const detail::NoAutograd no_autograd;
  c10::SmallVector<Activations, 8> parts;
  for (Member& member : members_) {
    parts.push_back(rows_of(activations, member.first_row, member.tokens));
    if (!extra_ && member.tokens > 1)
      on_behalf_of(member, [&] { member.state->make_room(layer, member.tokens, member.phase); });
    if (extra_) member.state->layers[layer].cache.refreeze();
    if (member.failure) member.state->discard_cache();
    if (!extra_) member.state->note_queries(layer, member.phase, parts.back().queries);
    member.state->layers[layer].cache.tail().append(parts.back().keys, parts.back().values, member.state->tokens_seen);
  }
  at::Tensor output = with_attention ? attend(layer, activations.queries) : at::Tensor();
  if (extra_) {
    after_extra_pass(layer, activations);
  } else {
    press_layer(layer, {parts.data(), parts.size()});
  }
  ++next_layer_;
  return output;
}

at::Tensor Step::Run::attend(int64_t layer, const at::Tensor& queries) {
  sealed_rows_.clear();
  c10::SmallVector<size_t, 8> counts;
  for (const Member& member : members_) {
    const detail::LayerCache& cache = member.state->layers[layer].cache;
    const size_t before = sealed_rows_.size();
    for (const detail::SealedPart& part : cache.sealed()) {
      if (part.rows.entries() > 0) sealed_rows_.push_back(part.rows.rows());
    }
    for (const detail::CachePart& part : cache.rounded()) sealed_rows_.push_back(part.rows());
    counts.push_back(sealed_rows_.size() - before);
  }
  c10::SmallVector<ops::AttentionSequence, 8> sequences;
  std::span<const ops::CachedHeads> rest = sealed_rows_;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    sequences.push_back({member.state->layers[layer].cache.tail().rows(), member.tokens, rest.first(counts[i])});
    rest = rest.subspan(counts[i]);
  }
  // A window that hides nothing yet would only keep a GPU from its quickest kernels.
  const int64_t window = model().layers[layer].sliding_window;
  const auto outgrows = [&](const Member& member) { return member.next_position() > window; };
  at::Tensor output =
      ops::attention(queries, sequences, {model().scale(), std::ranges::any_of(members_, outgrows) ? window : 0});
  sealed_rows_.clear();  // They hold planes that the window may be about to free.
  return output;
}

void Step::Run::press_layer(int64_t layer, std::span<const Activations> by_member) {
  const auto is_pressed = [&](const Member& member) { return member.state->presses(layer, member.phase); };
  const bool any_pressed = std::ranges::any_of(members_, is_pressed);
  detail::DeviceStopwatch& batch_watch = members_[0].state->press_watches[layer];
  if (any_pressed) batch_watch.start();
  for (size_t i = 0; i < members_.size(); ++i) {
    Member& member = members_[i];
    const detail::Stopwatch watch;
    on_behalf_of(member,
                 [&] { member.state->after_attention(layer, member.next_position(), member.phase, by_member[i]); });
    if (is_pressed(member)) member.press_seconds += watch.seconds();
  }
  if (any_pressed) batch_watch.stop();
}

void Step::Run::after_extra_pass(int64_t layer, const Activations& activations) {
  if (extra_->watch != nullptr) return (*extra_->watch)(layer, activations);
  const Member& member = members_[0];
  Session::State& state = *member.state;
  if (extra_->probe == nullptr) {
    // The press has yet to choose among the entries of its own layers.
    if (!state.is_pressed(layer)) state.trim_to_window(layer, member.next_position(), member.phase);
    return;
  }
  if (state.is_pressed(layer))
    (*extra_->probe)(state.open_layer(layer, member.next_position(), member.phase, activations));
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
  const size_t each = 1 + model().kv_heads;
  for (size_t i = 0; i < waiting.size(); ++i) {
    Member& member = *waiting[i].first;
    const int64_t layer = waiting[i].second;
    on_behalf_of(member, [&] {
      member.state->layers[layer].cache.tail().settle({on_host.first.const_data_ptr<int64_t>() + i * each, each});
      member.state->trim_to_window(layer, member.next_position(), member.phase);
    });
  }
  return on_host.second;
}

/// Timing each sequence on a GPU would cost more than many presses do, so they share the batch's time as on the host.
void Step::Run::count_press_time() {
  const double on_devices = members_[0].state->take_press_seconds();
  double on_host = 0;
  for (const Member& member : members_) on_host += member.press_seconds;
  if (on_host == 0) return;
  for (const Member& member : members_) member.state->compress_seconds += on_devices * member.press_seconds / on_host;
}

void Step::Run::commit(Member& member) {
  Session::State& state = *member.state;
  const bool was_protected = state.is_protecting();
  if (!extra_ || extra_->probe == nullptr) state.tokens_seen += member.tokens;
  if (was_protected && !state.is_protecting()) state.seal(detail::Hold::fixed, state.format());
  if (!extra_ && !was_protected && member.phase == Phase::context && state.traits.schedule.whole_context) {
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

at::Tensor Step::attend(int64_t layer, const Activations& activations) {
  return run_->run_layer(layer, activations, true);
}

void Step::observe(int64_t layer, const Activations& activations) { run_->run_layer(layer, activations, false); }

Step::Outcome Step::finish_each(const at::Tensor& result) { return run_->finish(result); }

at::Tensor Step::finish(const at::Tensor& result) {
  const Outcome outcome = run_->finish(result);
  for (const std::exception_ptr& failure : outcome.failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return outcome.result;
}

}  // namespace kvpress
