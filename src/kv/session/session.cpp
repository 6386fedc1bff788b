#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "session/state.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::fail;
using detail::Status;

/// For a module that does its own attention, which would be wrong without the biases.
const detail::LayerCache& unbiased_cache(const Session::State& state, int64_t layer) {
  if (layer < 0 || layer >= std::ssize(state.layers)) fail("there is no layer {} among {}", layer, state.layers.size());
  const detail::LayerCache& cache = state.layers[layer].cache;
  const auto is_biased = [](const CachePart* part) { return part->find_column(detail::logit_bias_column) != 0; };
  if (std::ranges::any_of(cache.parts(), is_biased))
    fail("the entries of layer {} have logit biases, which only Step::attend() applies", layer);
  return cache;
}

/// A plane's rows of one head, part after part, with keys and values as float32.
at::Tensor whole_head(const detail::LayerCache& cache, size_t plane, int64_t head) {
  std::vector<at::Tensor> pieces;
  for (const CachePart* const part : cache.parts()) {
    const at::Tensor rows = part->head_rows(plane, head);
    std::vector<int64_t> lengths(part->heads());
    lengths[head] = rows.size(0);
    pieces.push_back(plane == CachePart::positions ? rows.to(at::kLong) : part->decode(plane, rows, lengths));
  }
  return at::cat(pieces);
}

/// `source` under `press`, with empty layers.
std::shared_ptr<Session::State> empty_like(const Session::State& source, const AnyPress& press,
                                           const SessionOptions& options) {
  auto copy = std::make_shared<Session::State>(source.model, press, options);
  copy->options.record.reset();
  copy->long_range = source.long_range;
  copy->fed = source.fed;
  copy->is_chat = source.is_chat;
  copy->limit_chose_budget = source.limit_chose_budget;
  return copy;
}

}  // namespace

Session::Session(std::shared_ptr<const ModelInfo> model, const AnyPress& press, const SessionOptions& options)
    : state_(std::make_shared<State>(std::move(model), press, options)) {}
Session::Session(std::shared_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

Session::State& Session::usable() const {
  if (!state_) fail("this session was moved from");
  if (state_->status == Status::busy) fail("this session is in the middle of a step");
  if (state_->status == Status::failed) fail("a step on this session failed; use a fork made earlier");
  return *state_;
}

Session Session::fork() const {
  const State& source = usable();
  const detail::NoAutograd no_autograd;
  std::shared_ptr<State> copy = empty_like(source, source.press, source.options);
  for (size_t i = 0; i < source.layers.size(); ++i) {
    copy->layers[i].cache.share(source.layers[i].cache);
    copy->layers[i].press_state = source.layers[i].press_state;
    copy->layers[i].trimmed_to = source.layers[i].trimmed_to;
  }
  copy->status = source.status;
  copy->tokens_seen = source.tokens_seen;
  copy->announced = source.announced;
  copy->protect_until = source.protect_until;
  copy->meter.set_peak(source.meter.peak());
  copy->choices = source.choices;
  copy->warnings = source.warnings;
  copy->press_has_warned = source.press_has_warned;
  return Session(std::move(copy));
}

Session detail::emptied(const Session& session) {
  const Session::State& source = state_of(session);
  auto state = std::make_shared<Session::State>(source.model, source.press, source.options);
  state->is_chat = source.is_chat;
  state->limit_chose_budget = source.limit_chose_budget;
  state->warnings = source.warnings;
  return SessionAccess::from(std::move(state));
}

Session Session::fork_with(const AnyPress& press) const {
  return detail::fork_with(*this, press, usable().cache_type());
}

Session detail::fork_with(const Session& session, const AnyPress& press, std::optional<CacheType> type) {
  const Session::State& source = state_of(session);
  const NoAutograd no_autograd;
  SessionOptions options = source.options;
  options.cache_type = type ? std::optional(type->keys) : std::nullopt;
  options.value_type = type && type->values != type->keys ? std::optional(type->values) : std::nullopt;
  std::shared_ptr<Session::State> copy = empty_like(source, press, options);
  if (copy->format() != source.format()) {
    fail("a prefill with {} entries cannot stand for one with a cache of {}", name_of(source.format().type),
         name_of(copy->cache_type()));
  }
  const std::optional<Needs>& record = source.options.record;
  const Needs& needs = copy->traits.needs;
  if (source.press || !record || needs.step_queries() > record->step_queries() ||
      (needs.hidden_states > 0 && record->hidden_states == 0)) {
    fail("fork_with() needs a session without a press that recorded what {} needs", press.spec());
  }
  const int64_t tokens = source.tokens_seen;
  for (int64_t layer = 0; tokens > 0 && layer < std::ssize(source.layers); ++layer) {
    const Session::State::LayerState& recorded = source.layers[layer];
    copy->meter.admit(recorded.cache.bytes());
    copy->layers[layer].cache.share(recorded.cache);
    copy->layers[layer].trimmed_to = recorded.trimmed_to;
    if (copy->rounds(layer)) copy->layers[layer].press_state = recorded.press_state;  // The queries' sizes
    if (!copy->is_pressed(layer)) {
      copy->round_context(layer, tokens);
      continue;
    }
    const DenseLayer entries = session.dense(layer);
    if (entries.keys.size(1) != tokens || !recorded.cache.sealed().empty())
      fail("fork_with() needs a session that was fed one step of context");
    Activations activations = recorded.recorded;
    activations.keys = entries.keys.transpose(0, 1);
    activations.values = entries.values.transpose(0, 1);
    if (press) copy->press_watches[layer].start();
    copy->press_layer(layer, tokens, Phase::context, activations);
    copy->after_press(layer, tokens, Phase::context, activations);
    if (press) copy->press_watches[layer].stop();
  }
  copy->wait_for_devices();
  copy->compress_seconds = copy->take_press_seconds();
  copy->tokens_seen = tokens;
  if (copy->traits.schedule.whole_context && tokens > 0) copy->status = Status::unpressed;
  return SessionAccess::from(std::move(copy));
}

void Session::set_cache_limit(int64_t bytes) {
  State& state = usable();
  if (bytes < 0) fail("a cache limit cannot be {} bytes", bytes);
  if (bytes > 0 && state.meter.held() > bytes)
    fail<OverCacheLimit>("the cache takes {} bytes, which is above the limit of {}", state.meter.held(), bytes);
  state.options.cache_limit = bytes;
  state.meter.set_limit(bytes);
}

const std::shared_ptr<const ModelInfo>& Session::model() const { return usable().model; }
const AnyPress& Session::press() const { return usable().press; }
int64_t Session::tokens_seen() const { return usable().tokens_seen; }
int64_t Session::room() const { return usable().room(); }
double Session::compress_seconds() const { return usable().compress_seconds; }
const std::vector<Choice>& Session::choices() const { return usable().choices; }
const std::vector<std::string>& Session::warnings() const { return usable().warnings; }
void Session::warn(const std::string& message) { usable().warn(message); }

CacheStats Session::stats() const {
  const State& state = usable();
  CacheStats stats{.tokens = state.tokens_seen, .bytes = state.meter.held(), .peak_bytes = state.meter.peak()};
  for (const State::LayerState& layer : state.layers) {
    stats.entries += layer.cache.entries();
    stats.heads += state.model->kv_heads;
    stats.press_state_bytes += layer.press_state.bytes();
    stats.shared_bytes += layer.cache.inherited_bytes();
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
    std::vector<std::vector<int32_t>>& heads = all.emplace_back(state_->model->kv_heads);
    for (const CachePart* const part : layer.cache.parts()) {
      const at::Tensor positions = part->plane(CachePart::positions).cpu();
      const auto* const rows = positions.const_data_ptr<int32_t>();
      for (size_t h = 0; h < heads.size(); ++h) {
        const ops::Segment head = part->segments()[h];
        const auto added = heads[h].insert(heads[h].end(), rows + head.offset, rows + head.end());
        std::inplace_merge(heads[h].begin(), added, heads[h].end());
      }
    }
  }
  return all;
}

DenseLayer Session::dense(int64_t layer) const {
  const detail::LayerCache& cache = unbiased_cache(usable(), layer);
  std::vector<at::Tensor> keys;
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> positions;
  for (int64_t head = 0; head < state_->model->kv_heads; ++head) {
    const auto [sorted, order] = whole_head(cache, CachePart::positions, head).sort();
    if (head > 0 && sorted.size(0) != positions[0].size(0))
      fail("the heads of layer {} differ in length, so it has no dense form; use masked_key_indices()", layer);
    positions.push_back(sorted);
    keys.push_back(whole_head(cache, CachePart::keys, head).index_select(0, order).to(state_->model->dtype));
    values.push_back(whole_head(cache, CachePart::values, head).index_select(0, order).to(state_->model->dtype));
  }
  return {at::stack(keys), at::stack(values), at::stack(positions)};
}

at::Tensor Session::masked_key_indices(int64_t layer) const {
  const detail::LayerCache& cache = unbiased_cache(usable(), layer);
  const int64_t heads = state_->model->kv_heads;
  const at::Tensor gone =
      at::ones({heads, state_->tokens_seen}, at::TensorOptions(cache.tail().device()).dtype(at::kBool));
  for (int64_t h = 0; h < heads; ++h) gone[h].index_fill_(0, whole_head(cache, CachePart::positions, h), false);
  return gone.nonzero().t();
}

}  // namespace kvpress
