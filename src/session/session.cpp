#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>
#include <kvpress/session/step.hpp>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "core/stopwatch.hpp"
#include "session/state.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::LayerCache;
using State = Session::State;

class SessionRunner final : public Runner {
 public:
  SessionRunner(Session& session, State& state, std::span<const TokenId> context, const Session::Forward& forward,
                const PromptInfo& info)
      : session_(session), state_(state), tokens_(context), forward_(forward), prompt_(info) {
    open_layers();
  }

  std::span<const TokenId> tokens() const override { return tokens_; }
  const PromptInfo& prompt() const override { return prompt_; }
  std::span<Layer> layers() override { return layers_; }

  void probe(std::span<const TokenId> probe_tokens, const std::function<void(const Layer&)>& visit) override {
    state_.probe_visitor = &visit;
    run({.tokens = probe_tokens}, State::Mode::probing);
  }

  void extend(const Pass& pass) override { run(pass, State::Mode::extending); }

 private:
  void run(const Pass& pass, State::Mode mode) {
    state_.mode = mode;
    state_.in_step = false;
    Step step(session_, pass.size(), Phase::context);
    forward_(step, pass);
    step.finish();
    state_.in_step = true;
    state_.mode = State::Mode::pressing;
    open_layers();
  }

  void open_layers() {
    layers_.clear();
    for (int64_t layer = 0; layer < std::ssize(state_.layers); ++layer) {
      if (state_.is_pressed(layer)) layers_.push_back(state_.open_layer(layer, state_.tokens_seen, Phase::context, {}));
    }
  }

  Session& session_;
  State& state_;
  std::span<const TokenId> tokens_;
  const Session::Forward& forward_;
  const PromptInfo& prompt_;
  std::vector<Layer> layers_;
};

const LayerCache& cache_of(const State& state, int64_t layer) {
  if (layer < 0 || layer >= std::ssize(state.layers)) fail("there is no layer {} among {}", layer, state.layers.size());
  return state.layers[layer].cache;
}

void press_whole_context(Session& session, State& state, std::span<const TokenId> tokens,
                         const Session::Forward& forward, const PromptInfo& prompt) {
  if (std::ssize(tokens) != state.tokens_seen)
    fail("the context has {} tokens, not {}", state.tokens_seen, tokens.size());
  const detail::NoAutograd no_autograd;
  state.wait_for_devices();
  const detail::Stopwatch watch;
  state.in_step = true;
  const size_t warnings_before = state.warnings.size();
  SessionRunner runner(session, state, tokens, forward, prompt);
  state.press->after_context(runner);
  state.press_has_warned = state.press_has_warned || state.warnings.size() > warnings_before;
  for (int64_t layer = 0; layer < std::ssize(state.layers); ++layer) {
    state.layers[layer].cache.settle();
    state.trim_to_window(layer, state.tokens_seen, Phase::context);
    state.count_bytes(layer);
  }
  state.wait_for_devices();
  state.in_step = state.context_unfinished = false;
  state.compress_seconds += watch.seconds();
}

/// A press that has warned has given its own reason, and one that acts later still may evict.
void warn_if_idle(State& state, const CacheStats& stats) {
  if (!state.schedule.context || state.schedule.decoding || state.press_has_warned) return;
  const std::optional<Budget> target = state.press->target();
  if (stats.tokens == 0 || (target && target->as_ratio() == 0.0)) return;
  const std::string opening = fmt::format("{} evicted nothing from a context", state.press->press_name());
  // It may have been said of an earlier part of this one.
  std::erase_if(state.warnings, [&](const std::string& warning) { return warning.starts_with(opening); });
  if (stats.entries < stats.entries_without_press) return;
  const bool slides = stats.entries < stats.tokens * stats.heads;
  state.warn(opening + (slides ? ", beyond what the model's sliding window drops by itself"
                               : ": its budget, window or threshold let all of it stay"));
}

/// `source` under `press`, with empty layers.
std::unique_ptr<State> copy_counters(const State& source, const AnyPress& press) {
  auto copy = std::make_unique<State>(source.model, press, source.options);
  copy->options.record.reset();
  copy->long_range = source.long_range;
  copy->context_unfinished = source.context_unfinished;
  return copy;
}

}  // namespace

Session::Session(std::shared_ptr<const ModelInfo> model, const AnyPress& press, const SessionOptions& options)
    : state_(std::make_unique<State>(std::move(model), press, options)) {}
Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

State& Session::usable() const {
  if (!state_) fail("this session was moved from");
  if (state_->in_step) fail("this session is in the middle of a step, or one failed; use a fork made earlier");
  return *state_;
}

Session Session::fork() const {
  const State& source = usable();
  const detail::NoAutograd no_autograd;
  std::unique_ptr<State> copy = copy_counters(source, source.press);
  for (size_t i = 0; i < source.layers.size(); ++i) {
    const State::LayerState& layer = source.layers[i];
    copy->layers[i] = {.cache = layer.cache.clone(),
                       .press_state = layer.press_state,
                       .counted_bytes = layer.counted_bytes,
                       .protected_gone = layer.protected_gone};
  }
  copy->tokens_seen = source.tokens_seen;
  copy->bytes = source.bytes;
  copy->peak_bytes = source.peak_bytes;
  copy->warnings = source.warnings;
  copy->press_has_warned = source.press_has_warned;
  return Session(std::move(copy));
}

Session Session::fork_with(const AnyPress& press) const {
  const State& source = usable();
  const detail::NoAutograd no_autograd;
  std::unique_ptr<State> copy = copy_counters(source, press);
  const std::optional<Needs>& record = source.options.record;
  if (source.press || !record || copy->needs.step_queries() > record->step_queries() ||
      (copy->needs.hidden_states > 0 && record->hidden_states == 0)) {
    fail("fork_with() needs a session without a press that recorded what {} needs", press.spec());
  }
  const int64_t tokens = source.tokens_seen;
  for (int64_t layer = 0; tokens > 0 && layer < std::ssize(source.layers); ++layer) {
    copy->layers[layer].cache = source.layers[layer].cache.clone();
    copy->layers[layer].protected_gone = source.layers[layer].protected_gone;
    if (copy->is_pressed(layer)) {
      const DenseLayer entries = dense(layer);
      if (entries.keys.size(1) != tokens) fail("fork_with() needs a session that was fed one step of context");
      Activations activations = source.layers[layer].recorded;
      activations.keys = entries.keys.transpose(0, 1);
      activations.values = entries.values.transpose(0, 1);
      if (press) copy->press_watches[layer].start();
      copy->after_attention(layer, tokens, Phase::context, activations);
      if (press) copy->press_watches[layer].stop();
    }
    copy->count_bytes(layer);
  }
  copy->wait_for_devices();
  copy->compress_seconds = copy->take_press_seconds();
  copy->tokens_seen = tokens;
  copy->context_unfinished = copy->schedule.whole_context && tokens > 0;
  return Session(std::move(copy));
}

void Session::announce_context(int64_t tokens, int64_t chunk) {
  State& state = usable();
  state.check_room(tokens, Phase::context);
  const bool in_pieces = chunk > 0 || state.tokens_seen > 0;
  if (in_pieces && (state.needs.every_token || state.schedule.whole_context)) {
    fail("{} needs the whole context at once, so it cannot compress it piece by piece", state.press.spec());
  }
  if (chunk > 0 && state.press && !state.schedule.context) {
    state.warn(fmt::format("{} leaves the context whole, so chunks do not bound it", state.press->press_name()));
  }
  const detail::NoAutograd no_autograd;
  state.expect_length(state.tokens_seen + tokens);
}

void Session::finish_context(std::span<const TokenId> tokens, const Forward& forward, const PromptInfo& prompt) {
  State& state = usable();
  if (state.context_unfinished) press_whole_context(*this, state, tokens, forward, prompt);
  warn_if_idle(state, stats());
}

const std::shared_ptr<const ModelInfo>& Session::model() const { return usable().model; }
const AnyPress& Session::press() const { return usable().press; }
int64_t Session::tokens_seen() const { return usable().tokens_seen; }
double Session::compress_seconds() const { return usable().compress_seconds; }
const std::vector<std::string>& Session::warnings() const { return usable().warnings; }
void Session::warn(const std::string& message) { usable().warn(message); }

CacheStats Session::stats() const {
  const State& state = usable();
  CacheStats stats{.tokens = state.tokens_seen, .bytes = state.bytes, .peak_bytes = state.peak_bytes};
  for (const State::LayerState& layer : state.layers) {
    stats.entries += layer.cache.entries();
    stats.heads += layer.cache.heads();
    stats.press_state_bytes += layer.press_state.bytes();
  }
  for (const LayerInfo& layer : state.model->layers)
    stats.entries_without_press += state.model->kv_heads * (stats.tokens - layer.first_visible(stats.tokens));
  stats.uncompressed_bytes =
      2 * stats.tokens * stats.heads * RowFormat{ops::row_type(state.model->dtype), state.model->head_dim}.bytes();
  return stats;
}

KeptTokens Session::kept() const {
  KeptTokens all;
  for (const State::LayerState& layer : usable().layers) {
    const at::Tensor positions = layer.cache.plane(LayerCache::positions).cpu();
    const auto* const rows = positions.const_data_ptr<int32_t>();
    all.emplace_back();
    for (const ops::Segment& head : layer.cache.segments())
      all.back().emplace_back(rows + head.offset, rows + head.end());
  }
  return all;
}

DenseLayer Session::dense(int64_t layer) const {
  const LayerCache& cache = cache_of(usable(), layer);
  const int64_t length = cache.segments()[0].length;
  if (std::ranges::count(cache.segments(), length, &ops::Segment::length) != cache.heads()) {
    fail("the heads of layer {} differ in length, so it has no dense form; use masked_key_indices()", layer);
  }
  const auto by_head = [&](size_t plane) { return cache.packed(plane).unflatten(0, {cache.heads(), length}); };
  const auto vectors = [&](size_t plane) {
    return ops::decode_rows(by_head(plane), cache.format()).to(state_->model->dtype);
  };
  return {vectors(LayerCache::keys), vectors(LayerCache::values), by_head(LayerCache::positions).to(at::kLong)};
}

at::Tensor Session::masked_key_indices(int64_t layer) const {
  const LayerCache& cache = cache_of(usable(), layer);
  const at::Tensor gone =
      at::ones({cache.heads(), state_->tokens_seen}, at::TensorOptions(cache.device()).dtype(at::kBool));
  for (int64_t h = 0; h < cache.heads(); ++h) {
    const ops::Segment head = cache.segments()[h];
    gone[h].index_fill_(0, cache.plane(LayerCache::positions).narrow(0, head.offset, head.length).to(at::kLong), false);
  }
  return gone.nonzero().t();
}

}  // namespace kvpress
