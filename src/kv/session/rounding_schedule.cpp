#include "session/rounding_schedule.hpp"

#include <ATen/ATen.h>

#include "session/session_layer.hpp"

namespace kvpress::detail {

bool SessionLayer::rounds() const {
  const int64_t window = info().sliding_window;
  return settings_.is_quantized() && !settings_.options.record && (window == 0 || window >= least_rounded_window);
}

void SessionLayer::note_queries(Phase phase, const at::Tensor& queries) {
  if (phase == Phase::generated || !(rounds() || settings_.options.record)) return;
  const std::string name(query_energy_name);
  const at::Tensor energy =
      at::linalg_vector_norm(queries, 2, 0, /*keepdim=*/false, at::kFloat).square().unflatten(0, {heads(), -1}).sum(1);
  const at::Tensor earlier = press_state.tensor(name);
  press_state.set(name, earlier.defined() ? earlier + energy : energy);
}

std::optional<RoundingRun> SessionLayer::due_run(Intake intake) {
  const int64_t undecided = std::min(cache.take_undecided_tokens(), most_undecided_tokens);
  if (!rounds() || cursor_.is_protecting() || (is_pressed() && !cursor_.waiting.empty())) return std::nullopt;
  const int64_t next_position = cursor_.after(intake);
  const int64_t newest = std::max(exact_newest(exact_format()), settings_.traits.schedule.decoding ? undecided : 0);
  const int64_t first = std::max({cache.progress().until, exact_sinks, settings_.options.protected_tokens});
  const int64_t end = next_position - newest;
  // Trying costs a GPU a wait, so generation does not try again at once if a run had too few entries.
  const bool may_try = intake.phase != Phase::generated || (end - first) % rounding_interval < intake.tokens;
  const bool is_full = end - first >= rounding_interval && may_try;
  if (end <= first || (!is_full && end != cache.progress().horizon)) return std::nullopt;

  const int64_t span_end = std::max(cursor_.announced.end, next_position) - newest;
  const bool is_document =
      intake.phase == Phase::context && (span_end - first >= least_document_tokens || cache.rounded().empty());
  return RoundingRun{.first = std::max(first, std::min(end - 1, info().first_visible(next_position))),
                     .end = end,
                     .last_end = is_document ? span_end : std::numeric_limits<int64_t>::max(),
                     .key_format = key_format(),
                     .value_format = value_format(),
                     .rope = &rope(),
                     .query_energy = press_state.tensor(std::string(query_energy_name))};
}

void SessionLayer::round_context(Intake intake) {
  cache.refreeze();
  if (const std::optional<RoundingRun> run = due_run(intake)) cache.round(*run);
}

}  // namespace kvpress::detail
