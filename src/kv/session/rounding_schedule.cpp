#include "session/rounding_schedule.hpp"

#include <ATen/ATen.h>

#include "session/state.hpp"

namespace kvpress {

bool Session::State::rounds(int64_t layer) const {
  const int64_t window = model->layers[layer].sliding_window;
  return key_format().quantized() && !options.record && (window == 0 || window >= detail::least_rounded_window);
}

void Session::State::note_queries(int64_t layer, Phase phase, const at::Tensor& queries) {
  if (phase == Phase::generated || !(rounds(layer) || options.record)) return;
  PressState& state = layers[layer].press_state;
  const std::string name(detail::query_energy_name);
  const at::Tensor energy = at::linalg_vector_norm(queries, 2, 0, /*keepdim=*/false, at::kFloat)
                                .square()
                                .unflatten(0, {model->kv_heads, -1})
                                .sum(1);
  const at::Tensor earlier = state.tensor(name);
  state.set(name, earlier.defined() ? earlier + energy : energy);
}

std::optional<detail::RoundingRun> Session::State::due_run(int64_t layer, int64_t next_position, Phase phase) {
  detail::LayerCache& cache = layers[layer].cache;
  const int64_t undecided = std::min(cache.take_undecided_tokens(), detail::most_undecided_tokens);
  if (!rounds(layer) || is_protecting()) return std::nullopt;
  const int64_t newest = std::max(detail::exact_newest(format()), traits.schedule.decoding ? undecided : 0);
  const int64_t first = std::max({cache.progress().until, detail::exact_sinks, options.protected_tokens});
  const int64_t end = next_position - newest;
  // Trying costs a GPU a wait, so generation does not try again at once if a run had too few entries.
  const bool may_try =
      phase != Phase::generated || (end - first) % detail::rounding_interval < next_position - tokens_seen;
  const bool is_full = end - first >= detail::rounding_interval && may_try;
  if (end <= first || (!is_full && end != cache.progress().horizon)) return std::nullopt;

  const int64_t span_end = std::max(announced.end, next_position) - newest;
  const bool is_document =
      phase == Phase::context && (span_end - first >= detail::least_document_tokens || cache.rounded().empty());
  return detail::RoundingRun{
      .first = std::max(first, std::min(end - 1, model->layers[layer].first_visible(next_position))),
      .end = end,
      .last_end = is_document ? span_end : std::numeric_limits<int64_t>::max(),
      .key_format = key_format(),
      .value_format = value_format(),
      .rope = &rope(layer),
      .query_energy = layers[layer].press_state.tensor(std::string(detail::query_energy_name))};
}

void Session::State::round_context(int64_t layer, int64_t next_position) {
  detail::LayerCache& cache = layers[layer].cache;
  cache.refreeze();
  if (const std::optional<detail::RoundingRun> run = due_run(layer, next_position, Phase::context)) cache.round(*run);
}

}  // namespace kvpress
