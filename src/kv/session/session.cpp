#include <ATen/ATen.h>

#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "session/state.hpp"

namespace kvpress {
namespace {

using detail::CachePart;
using detail::fail;
using detail::SessionLayer;
using detail::Status;

/// For a module that does its own attention, which would be wrong without the biases.
const detail::LayerCache& unbiased_cache(const Session::State& state, int64_t layer) {
  if (layer < 0 || layer >= std::ssize(state.layers)) fail("there is no layer {} among {}", layer, state.layers.size());
  const detail::LayerCache& cache = state.layers[layer].cache;
  const auto is_biased = [](const CachePart* part) { return part->find_column(logit_bias_column) != 0; };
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

/// Makes of `recorded` what a step of `tokens` would have left in `layer`. `entries` are those of `recorded`.
void press_recording(SessionLayer& layer, const SessionLayer& recorded, const DenseLayer& entries, int64_t tokens) {
  if (entries.keys.size(1) != tokens || !recorded.cache.sealed().empty())
    fail("fork_with() needs a session that was fed one step of context");
  Activations activations = recorded.recorded;
  activations.keys = entries.keys.transpose(0, 1);
  activations.values = entries.values.transpose(0, 1);
  const bool is_timed = layer.presses({tokens});
  if (is_timed) layer.press_watch.start();
  layer.press({tokens}, activations);
  layer.after_press({tokens}, activations);
  if (is_timed) layer.press_watch.stop();
}

}  // namespace

Session::Session(std::shared_ptr<const ModelInfo> model, const AnyPress& press, const SessionOptions& options)
    : state_(std::make_shared<State>(detail::SessionSettings(std::move(model), press, options))) {}
Session::Session(std::shared_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

Session::State& Session::usable() const {
  if (!state_) fail("this session was moved from");
  if (state_->cursor.status == Status::busy) fail("this session is in the middle of a step");
  if (state_->cursor.status == Status::failed) fail("a step on this session failed; use a fork made earlier");
  return *state_;
}

Session Session::fork() const {
  const State& source = usable();
  const detail::NoAutograd no_autograd;
  auto copy = std::make_shared<State>(source.settings, source.cursor);
  copy->settings.options.record.reset();
  copy->remarks = source.remarks;
  copy->meter.set_peak(source.meter.peak());
  for (size_t i = 0; i < source.layers.size(); ++i) copy->layers[i].share(source.layers[i]);
  return Session(std::move(copy));
}

Session Session::emptied() const {
  auto empty = std::make_shared<State>(usable().settings);
  empty->remarks.warnings = warnings();
  return Session(std::move(empty));
}

Session Session::fork_with(const AnyPress& press) const {
  return fork_with(press, options().cache_type, options().value_type);
}

Session Session::fork_with(const AnyPress& press, std::optional<RowType> cache_type,
                           std::optional<RowType> value_type) const {
  const State& source = usable();
  const detail::NoAutograd no_autograd;
  SessionOptions chosen = options();
  chosen.cache_type = cache_type;
  chosen.value_type = value_type;
  const std::optional<Needs> record = std::exchange(chosen.record, std::nullopt);
  detail::SessionSettings settings = source.settings;
  settings.set_options(chosen);
  settings.set_press(press);
  if (settings.exact_type() != source.settings.exact_type()) {
    fail("a prefill with {} entries cannot stand for one with a cache of {}",
         detail::name_of(source.settings.exact_type()), detail::name_of(settings.cache_type()));
  }
  const Needs& needs = settings.traits.needs;
  if (source.settings.press || !record || needs.step_queries() > record->step_queries() ||
      (needs.hidden_states > 0 && record->hidden_states == 0)) {
    fail("fork_with() needs a session without a press that recorded what {} needs", press.spec());
  }

  auto copy = std::make_shared<State>(settings,
                                      detail::Cursor{.long_range = source.cursor.long_range, .fed = source.cursor.fed});
  const int64_t tokens = tokens_seen();
  for (int64_t i = 0; tokens > 0 && i < std::ssize(source.layers); ++i) {
    SessionLayer& layer = copy->layers[i];
    copy->meter.admit(source.layers[i].cache.bytes());
    layer.share(source.layers[i]);
    if (!layer.rounds()) layer.press_state = {};  // It has only the queries' sizes.
    if (layer.is_pressed()) {
      press_recording(layer, source.layers[i], dense(i), tokens);
    } else {
      layer.round_context({tokens});
    }
  }
  copy->wait_for_devices();
  copy->compress_seconds = copy->take_press_seconds();
  copy->cursor.tokens_seen = tokens;
  if (settings.traits.schedule.whole_context && tokens > 0) copy->cursor.status = Status::unpressed;
  return Session(std::move(copy));
}

void Session::go_on_from(Session prefix) {
  const detail::SessionSettings& own = usable().settings;
  State& other = prefix.usable();
  if (other.settings.model != own.model || other.settings.cache_type() != own.cache_type())
    fail("a session cannot go on from one with another model or cache type");
  prefix.set_cache_limit(own.options.cache_limit);
  prefix.set_grant({});
  other.settings = own;
  *this = std::move(prefix);
}

std::string Session::settings_key() const {
  const detail::SessionSettings& settings = usable().settings;
  // Two classes may go by one name.
  const BasePress* const own = settings.press.get();
  std::string press_class = own != nullptr ? typeid(*own).name() : "";
  if (own != nullptr && detail::revision_of(*own) > 0) press_class += fmt::format("#{}", detail::revision_of(*own));
  // Older prefixes, with a bare count, were pressed with the protected tokens in view, and must miss.
  const int64_t count = options().protected_tokens;
  const std::string leading = fmt::format("{}{}", own != nullptr && count > 0 ? "span:" : "", count);
  return fmt::format("{:?} {} {} {} {} {} {}", settings.press.spec(), press_class, settings.is_chat,
                     detail::name_of(settings.cache_type()), options().seed, leading, options().cache_limit);
}

void Session::set_cache_limit(int64_t bytes) {
  State& state = usable();
  if (bytes < 0) fail("a cache limit cannot be {} bytes", bytes);
  if (bytes > 0 && state.meter.held() > bytes)
    fail<OverCacheLimit>("the cache takes {} bytes, which is above the limit of {}", state.meter.held(), bytes);
  state.settings.options.cache_limit = bytes;
  state.meter.set_limit(bytes);
}

void Session::set_grant(Grant grant) {
  State& state = usable();
  if (!grant) return state.meter.set_grant({});
  state.meter.set_grant(
      [&state, grant = std::move(grant)](int64_t total) { return grant(total, state.shared_blocks()); });
}

void Session::reserve_token() {
  const detail::NoAutograd no_autograd;
  usable().prepare({1, Phase::generated});
}

void Session::expect_chat() { usable().settings.is_chat = true; }
void Session::warn(const std::string& message) { usable().remarks.warn(message); }
std::vector<std::string> Session::take_warnings() { return std::exchange(usable().remarks.warnings, {}); }
void Session::check_length(int64_t tokens, std::string_view what) const { usable().check_length(tokens, what); }
void Session::check_further_spans(int64_t count) const { usable().check_further_spans(count); }

const std::shared_ptr<const ModelInfo>& Session::model() const { return usable().settings.model; }
const AnyPress& Session::press() const { return usable().settings.press; }
const SessionOptions& Session::options() const { return usable().settings.options; }
Schedule Session::schedule() const { return usable().settings.traits.schedule; }
bool Session::is_quantized() const { return usable().settings.is_quantized(); }
bool Session::is_protecting() const { return usable().cursor.is_protecting(); }
int64_t Session::tokens_seen() const { return usable().cursor.tokens_seen; }
std::vector<TokenId> Session::distinct_tokens() const { return usable().cursor.fed.distinct(); }
int64_t Session::room() const { return usable().room(); }
double Session::compress_seconds() const { return usable().compress_seconds; }
const std::vector<Choice>& Session::choices() const { return usable().remarks.choices; }
const std::vector<std::string>& Session::warnings() const { return usable().remarks.warnings; }
bool Session::affords(int64_t bytes) const { return usable().meter.affords(bytes); }
int64_t Session::bytes() const { return usable().meter.held(); }
std::vector<SharedBlock> Session::shared_blocks() const { return usable().shared_blocks(); }

CacheStats Session::stats() const {
  const State& state = usable();
  CacheStats stats{.tokens = state.cursor.tokens_seen, .bytes = state.meter.held(), .peak_bytes = state.meter.peak()};
  const RowType model_type = ops::row_type(state.model().dtype);
  for (const SessionLayer& layer : state.layers) {
    stats.entries += layer.cache.entries();
    stats.heads += layer.heads();
    stats.uncompressed_bytes += 2 * stats.tokens * layer.heads() * layer.format_of(model_type).bytes();
    stats.press_state_bytes += layer.press_state.bytes();
    stats.entries_without_press += layer.heads() * (stats.tokens - layer.info().first_visible(stats.tokens));
    stats.shared_bytes += layer.cache.inherited_bytes();
  }
  return stats;
}

KeptTokens Session::kept() const {
  KeptTokens all;
  for (const SessionLayer& layer : usable().layers) {
    std::vector<std::vector<int32_t>>& heads = all.emplace_back(layer.heads());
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
  for (int64_t head = 0; head < cache.tail().heads(); ++head) {
    const auto [sorted, order] = whole_head(cache, CachePart::positions, head).sort();
    if (head > 0 && sorted.size(0) != positions[0].size(0))
      fail("the heads of layer {} differ in length, so it has no dense form; use masked_key_indices()", layer);
    positions.push_back(sorted);
    keys.push_back(whole_head(cache, CachePart::keys, head).index_select(0, order).to(model()->dtype));
    values.push_back(whole_head(cache, CachePart::values, head).index_select(0, order).to(model()->dtype));
  }
  return {at::stack(keys), at::stack(values), at::stack(positions)};
}

at::Tensor Session::masked_key_indices(int64_t layer) const {
  const detail::LayerCache& cache = unbiased_cache(usable(), layer);
  const int64_t heads = cache.tail().heads();
  const at::Tensor gone = at::ones({heads, tokens_seen()}, at::TensorOptions(cache.tail().device()).dtype(at::kBool));
  for (int64_t h = 0; h < heads; ++h) gone[h].index_fill_(0, whole_head(cache, CachePart::positions, h), false);
  return gone.nonzero().t();
}

}  // namespace kvpress
