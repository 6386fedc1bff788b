#include "session/byte_plan.hpp"

#include "session/rounding_schedule.hpp"
#include "session/state.hpp"

namespace kvpress::detail {
namespace {

/// What a press may feed besides a span's own tokens when it asks the model about them.
constexpr int64_t probe_tokens = 64;
/// Such as stored scores, and the offsets of renumbered keys.
constexpr int64_t press_columns = 2;

/// For one head: its entries at their most, and those that one reallocation may hold twice.
struct HeadPeak {
  int64_t entries = 0;
  int64_t moving = 0;
};

int64_t first_unfixed_position(const LayerCache& cache) {
  for (const auto& [rows, hold] : cache.sealed()) {
    if (hold != Hold::fixed) return rows.coverage().first;
  }
  const Coverage& tail = cache.tail().coverage();
  return tail.tokens > 0 ? tail.first : std::numeric_limits<int64_t>::max();
}

class PeakEstimate {
 public:
  PeakEstimate(const Session::State& state, const PressTraits& traits, const Workload& work)
      : state_(state), traits_(traits), work_(work) {}

  ExpectedPeak expect() const {
    ExpectedPeak total;
    int64_t most_moving = 0;
    for (int64_t layer = 0; layer < std::ssize(state_.layers); ++layer) {
      const auto [resting_bytes, entries] = contents(layer);
      const HeadPeak peak = state_.is_pressed(layer) ? pressed_peak(entries) : unpressed_peak(entries);
      const LayerCache& cache = state_.layers[layer].cache;
      const int64_t protected_bytes = exact_bytes(layer, work_.protected_tokens + protected_question());
      const int64_t joinable =
          cache.joinable_bytes(work_.protected_tokens + work_.context_tokens + protected_question());
      if (state_.is_pressed(layer)) total.reach = std::max(total.reach, reach(cache, entries));
      total.resting_bytes += resting_bytes;
      const int64_t all = within_window(layer, peak.entries);
      const int64_t exact = exact_entries(layer, all);
      total.new_bytes += layer_bytes(exact, state_.format()) + rounded_bytes(layer, all - exact) + protected_bytes;
      total.new_bytes += calibrations_bytes(layer, all) + unrounded_bytes(cache);
      const int64_t rewritten = rewritten_by_rounding(layer, all);
      total.copied_bytes += turns_keys() ? resting_bytes : std::min(resting_bytes, joinable + rewritten);
      // Turned keys gain a column, which is less than a sixteenth of a row.
      if (turns_keys()) total.new_bytes += (resting_bytes + protected_bytes) / 16;
      const int64_t joined =
          joinable + layer_bytes(exact_entries(layer, std::min(most_joined_tokens, after_context(0))), state_.format());
      const int64_t copied = turns_keys() || acts_later() ? cache.largest_part_bytes() : 0;
      most_moving =
          std::max({most_moving, moving_bytes(layer, peak) + rewritten, joinable + protected_bytes, joined, copied});
    }
    total.new_bytes += most_moving;
    return total;
  }

 private:
  struct Contents {
    int64_t resting_bytes = 0;  ///< Of the sealed parts that stay as they are.
    int64_t entries = 0;        ///< The others', for each head.
  };

  bool acts_later() const { return !work_.protects_prompt && (traits_.schedule.decoding || traits_.schedule.question); }

  Contents contents(int64_t layer) const {
    const bool reopens =
        state_.is_pressed(layer) && (acts_later() || (work_.context_tokens > 0 && traits_.bounds_all_spans()));
    const LayerCache& cache = state_.layers[layer].cache;
    Contents now{.entries = cache.tail().entries()};
    for (const auto& [rows, hold] : cache.sealed()) {
      if (reopens && hold != Hold::fixed) {
        now.entries += rows.entries();
      } else {
        now.resting_bytes += rows.bytes();
      }
    }
    now.resting_bytes +=
        std::ssize(cache.calibrations()) * calibration_bytes(state_.model->kv_heads, state_.model->head_dim);
    const int64_t first_open = first_unfixed_position(cache);
    for (const CachePart& part : cache.rounded()) {
      if (reopens && part.coverage().end > first_open) now.entries += part.entries();
      if (!reopens || part.coverage().first < first_open) now.resting_bytes += part.bytes();
    }
    now.entries = (now.entries + state_.model->kv_heads - 1) / state_.model->kv_heads;
    return now;
  }

  int64_t reach(const LayerCache& cache, int64_t entries) const {
    const int64_t resting = cache.entries() / state_.model->kv_heads - entries;
    const int64_t context = after_context(entries);
    const int64_t unpressed = std::min(context + step(), entries + work_.context_tokens);
    return resting + work_.protected_tokens + protected_question() + std::max(unpressed, after_answer(context));
  }

  int64_t protected_question() const { return work_.protects_prompt ? work_.question_tokens : 0; }

  bool turns_keys() const {
    const int64_t length =
        state_.tokens_seen + work_.protected_tokens + work_.context_tokens + work_.question_tokens + work_.new_tokens;
    return state_.outgrows_range(length) || traits_.schedule.closes_gaps || traits_.schedule.question;
  }

  /// Keys that a press moves become exact.
  bool may_renumber() const { return traits_.schedule.closes_gaps || traits_.schedule.question; }

  /// How many of a head's `entries` may be exact between two steps.
  int64_t exact_entries(int64_t layer, int64_t entries) const {
    if (!state_.rounds(layer) || may_renumber()) return entries;
    const bool judges_late = traits_.schedule.decoding && traits_.schedule.interval == 0;
    const int64_t newest = judges_late ? most_undecided_tokens : exact_newest(state_.format());
    // Those that wait as the prompt is protected stay exact.
    const int64_t waiting = (work_.protects_prompt ? 2 : 1) * (newest + rounding_interval + least_calibrated_entries);
    const int64_t unpressed = state_.is_pressed(layer) && traits_.schedule.whole_context ? step() : 0;
    const int64_t in_tail = state_.layers[layer].cache.tail().entries() / state_.model->kv_heads;
    const int64_t leading = std::max(exact_sinks, state_.options.protected_tokens);
    return std::min(entries, std::max(leading + waiting, in_tail + rounding_interval) + unpressed);
  }

  int64_t rounded_bytes(int64_t layer, int64_t entries) const {
    // Rows that have left a window are freed as slack is.
    const int64_t heads = state_.model->kv_heads;
    const bool slides = entries > 0 && state_.model->layers[layer].sliding_window > 0;
    return (slides ? CachePart::most_rows(entries * heads, heads) : entries * heads) *
           rounded_row_bytes(state_.key_format(), state_.value_format(), state_.press ? press_columns : 0);
  }

  /// A calibration serves at least half of its positions, unless a span ends first, and some entry.
  int64_t calibrations_bytes(int64_t layer, int64_t entries) const {
    if (!state_.rounds(layer)) return 0;
    const int64_t tokens = work_.protected_tokens + work_.context_tokens + work_.question_tokens + work_.new_tokens;
    const int64_t other_spans =
        std::max<int64_t>(0, work_.protected_tokens + work_.context_tokens - work_.longest_span);
    const int64_t count = 3 + 2 * tokens / calibrated_tokens + 2 * other_spans / least_document_tokens;
    return std::min(count, entries * state_.model->kv_heads) *
           calibration_bytes(state_.model->kv_heads, state_.model->head_dim);
  }

  int64_t unrounded_bytes(const LayerCache& cache) const {
    int64_t entries = 0;
    for (const CachePart& part : cache.rounded()) entries += part.entries();
    return may_renumber() ? entries * CachePart::bytes_per_row(state_.format(), press_columns) : 0;
  }

  /// What rounding a run copies: the rounded part that grows, and what is left of the parts that the run was in.
  int64_t rewritten_by_rounding(int64_t layer, int64_t entries) const {
    if (!state_.rounds(layer)) return 0;
    const LayerCache& cache = state_.layers[layer].cache;
    int64_t bytes = rounded_bytes(layer, std::min(entries, calibrated_tokens));
    if (cache.progress().horizon > cache.progress().until) bytes += cache.rounded().back().bytes();
    for (const auto& [rows, hold] : cache.sealed())
      bytes += hold != Hold::fixed && rows.coverage().end > cache.progress().until ? rows.bytes() : 0;
    return bytes;
  }

  /// What the one layer that is being worked on takes beyond its share.
  int64_t moving_bytes(int64_t layer, const HeadPeak& peak) const {
    const int64_t moving = moving_within_window(layer, peak.moving);
    if (!state_.rounds(layer) && state_.layers[layer].cache.rounded().empty())
      return layer_bytes(moving, state_.format());
    const int64_t longest_step = std::max(step(), work_.question_tokens);
    // A press has all that it sees thawed, and copies the survivors.
    const bool thaws =
        state_.is_pressed(layer) && (acts_later() || (traits_.schedule.context && work_.context_tokens > 0));
    if (thaws) return layer_bytes(moving, state_.format()) * (acts_later() ? 2 : 1);
    const int64_t exact = std::min(moving, exact_entries(layer, moving) + longest_step);
    return layer_bytes(exact, state_.format());
  }

  /// Of protected tokens, which have slack only while a window moves over them.
  int64_t exact_bytes(int64_t layer, int64_t tokens) const {
    if (tokens > 0 && state_.model->layers[layer].sliding_window > 0)
      return layer_bytes(within_window(layer, tokens), state_.format());
    return tokens * state_.model->kv_heads * CachePart::bytes_per_row(state_.format(), 0);
  }

  int64_t layer_bytes(int64_t entries, RowFormat format) const {
    const int64_t heads = state_.model->kv_heads;
    return CachePart::most_rows(entries * heads, heads) *
           CachePart::bytes_per_row(format, state_.press ? press_columns : 0);
  }

  /// A sealed part that the window has almost left may still take its bytes beside a full tail.
  int64_t within_window(int64_t layer, int64_t entries) const {
    const int64_t window = state_.model->layers[layer].sliding_window;
    const bool trims_late = state_.is_pressed(layer) && traits_.schedule.whole_context;
    return window == 0 || trims_late ? entries : std::min(entries, 2 * window);
  }

  int64_t moving_within_window(int64_t layer, int64_t entries) const {
    const int64_t longest_step = std::max(step(), work_.question_tokens);
    return std::min(entries, within_window(layer, entries) + (state_.is_pressed(layer) ? 2 : 1) * longest_step);
  }

  int64_t step() const { return work_.chunk > 0 ? std::min(work_.chunk, work_.longest_span) : work_.longest_span; }

  HeadPeak unpressed_peak(int64_t entries) const {
    const int64_t all = entries + work_.context_tokens + work_.question_tokens + work_.new_tokens;
    return {all, all};
  }

  /// How many entries of the cache's type take the bytes that are left of the context.
  int64_t shrunk_context() const {
    constexpr double most_sure_shrink = 16;  // Beyond it, a short span keeps more than its share.
    if (traits_.schedule.shrink == 1 || step() < Workload::least_shrinking_tokens) return work_.context_tokens;
    const int64_t bytes = (work_.context_tokens - work_.short_span_tokens) * 2 * state_.format().bytes();
    const double left = static_cast<double>(bytes) / std::min(traits_.schedule.shrink, most_sure_shrink);
    return work_.short_span_tokens +
           static_cast<int64_t>(left) / rounded_row_bytes(state_.key_format(), state_.value_format(), 0);
  }

  int64_t after_context(int64_t entries) const {
    const std::optional<Budget>& budget = traits_.context_budget;
    const int64_t all = entries + work_.context_tokens;
    if (!budget || work_.context_tokens == 0) return entries + shrunk_context();
    const int64_t kept = traits_.bounds_all_spans() ? budget->kept(all) : entries + budget->kept(work_.context_tokens);
    return std::min(all, kept + state_.options.protected_tokens);
  }

  int64_t after_answer(int64_t context) const {
    const int64_t prompt = context + work_.question_tokens - protected_question();
    const std::optional<int64_t> target = traits_.decoding_budget ? traits_.decoding_budget->as_count() : std::nullopt;
    if (!target || traits_.schedule.interval == 0) return prompt + work_.new_tokens;
    if (work_.protects_prompt) return prompt + std::min(work_.new_tokens, *target + traits_.schedule.interval);
    const int64_t after_compression = *target + state_.options.protected_tokens;
    const int64_t interval = traits_.schedule.interval;
    // A later turn may begin just before a compression, and its reply just after.
    if (state_.is_chat) return std::max(prompt, after_compression + interval + work_.question_tokens) + interval;
    return std::min(prompt + work_.new_tokens, std::max(prompt, after_compression) + traits_.schedule.interval);
  }

  HeadPeak pressed_peak(int64_t entries) const {
    const int64_t context = after_context(entries);
    const int64_t answer = after_answer(context);
    if (work_.context_tokens == 0 || !traits_.schedule.context) return {answer, answer};
    // All layers wait for a press of the whole context. Any other leaves only one uncompressed at a time.
    const int64_t unpressed = std::min(context + step(), entries + work_.context_tokens);
    const bool waits = traits_.schedule.whole_context;
    // A press may give one layer twice the mean.
    const int64_t moving = 2 * context + 2 * step() + (waits ? probe_tokens : 0);
    return {std::max(answer, waits ? unpressed : context), std::max(answer, moving)};
  }

  const Session::State& state_;
  const PressTraits& traits_;
  const Workload& work_;
};

}  // namespace

ExpectedPeak expected_peak(const Session& session, const PressTraits& traits, const Workload& work) {
  return PeakEstimate(state_of(session), traits, work).expect();
}

int64_t most_further_tokens(const Session& session) {
  return state_of(session).traits.schedule.closes_gaps ? most_renumbered_tokens : session.room();
}

}  // namespace kvpress::detail
