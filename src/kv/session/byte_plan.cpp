#include "session/byte_plan.hpp"

#include "session/chat_bounds.hpp"
#include "session/rounding_schedule.hpp"
#include "session/state.hpp"

namespace kvpress::detail {
namespace {

/// What a press may feed besides a span's own tokens when it asks the model about them.
constexpr int64_t probe_tokens = 64;
/// Of a chat's turns that a press lets wait.
constexpr int64_t most_waiting_tokens = 1024;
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
      : state_(state), traits_(traits), work_(work), bounds_(chat_bounds(state)) {
    if (!state.settings.tends_chat() || work.context_tokens == 0) return;
    // Short turns are pressed together, with those that have waited.
    work_.context_tokens += std::ssize(state.cursor.waiting);
    const int64_t most_waiting = bounds_ ? std::min(bounds_->chunk, most_waiting_tokens) : most_waiting_tokens;
    if (bounds_) work_.chunk = work.chunk > 0 ? std::min(work.chunk, bounds_->chunk) : bounds_->chunk;
    work_.short_span_tokens = std::min(work.short_span_tokens + std::ssize(state.cursor.waiting), most_waiting);
    work_.longest_span = work_.chunk = step() + work_.short_span_tokens;
  }

  ExpectedPeak expect() const {
    ExpectedPeak total;
    int64_t most_moving = 0;
    for (const SessionLayer& layer : state_.layers) {
      const auto [resting_bytes, entries] = contents(layer);
      const HeadPeak peak = layer.is_pressed() ? pressed_peak(layer, entries) : unpressed_peak(entries);
      const LayerCache& cache = layer.cache;
      const int64_t protected_bytes = exact_bytes(layer, work_.protected_tokens + protected_question());
      const int64_t joinable =
          cache.joinable_bytes(work_.protected_tokens + work_.context_tokens + protected_question());
      if (layer.is_pressed()) total.reach = std::max(total.reach, reach(layer, entries));
      total.resting_bytes += resting_bytes;
      const int64_t all = within_window(layer, peak.entries);
      const int64_t exact = exact_entries(layer, all);
      total.new_bytes += layer_bytes(layer, exact) + rounded_bytes(layer, all - exact) + protected_bytes;
      total.new_bytes += calibrations_bytes(layer, all) + unrounded_bytes(layer);
      const int64_t rewritten = rewritten_by_rounding(layer, all);
      total.copied_bytes += turns_keys() ? resting_bytes : std::min(resting_bytes, joinable + rewritten);
      // Turned keys gain a column, which is less than a sixteenth of a row.
      if (turns_keys()) total.new_bytes += (resting_bytes + protected_bytes) / 16;
      const int64_t joined =
          joinable + layer_bytes(layer, exact_entries(layer, std::min(most_joined_tokens, after_context(layer, 0))));
      const int64_t copied = turns_keys() || acts_later() ? cache.largest_part_bytes() : 0;
      most_moving =
          std::max({most_moving, moving_bytes(layer, peak) + rewritten, joinable + protected_bytes, joined, copied});
    }
    total.new_bytes += most_moving + working_bytes();
    // Older turns may all be fitted again.
    if (bounds_ && total.bytes() > bounds_->pressed_bytes) total.copied_bytes = total.resting_bytes;
    return total;
  }

 private:
  struct Contents {
    int64_t resting_bytes = 0;  ///< Of the sealed parts that stay as they are.
    int64_t entries = 0;        ///< The others', for each head.
  };

  bool acts_later() const { return !work_.protects_prompt && (traits_.schedule.decoding || traits_.schedule.question); }

  Contents contents(const SessionLayer& layer) const {
    const bool reopens =
        layer.is_pressed() && (acts_later() || (work_.context_tokens > 0 && traits_.bounds_all_spans()));
    const LayerCache& cache = layer.cache;
    Contents now{.entries = cache.tail().entries()};
    for (const auto& [rows, hold] : cache.sealed()) {
      if (reopens && hold != Hold::fixed) {
        now.entries += rows.entries();
      } else {
        now.resting_bytes += rows.bytes();
      }
    }
    now.resting_bytes += std::ssize(cache.calibrations()) * calibration_bytes(layer.heads(), layer.shape().head_dim);
    const int64_t first_open = first_unfixed_position(cache);
    for (const CachePart& part : cache.rounded()) {
      if (reopens && part.coverage().end > first_open) now.entries += part.entries();
      if (!reopens || part.coverage().first < first_open) now.resting_bytes += part.bytes();
    }
    now.entries = (now.entries + layer.heads() - 1) / layer.heads();
    return now;
  }

  int64_t reach(const SessionLayer& layer, int64_t entries) const {
    const int64_t resting = layer.cache.entries() / layer.heads() - entries;
    const int64_t context = after_context(layer, entries);
    const int64_t unpressed = std::min(context + step(), entries + work_.context_tokens);
    return resting + work_.protected_tokens + protected_question() + std::max(unpressed, after_answer(context));
  }

  int64_t protected_question() const { return work_.protects_prompt ? work_.question_tokens : 0; }

  bool turns_keys() const {
    const int64_t length = state_.cursor.tokens_seen + work_.protected_tokens + work_.context_tokens +
                           work_.question_tokens + work_.new_tokens;
    return state_.outgrows_range(length) || traits_.schedule.closes_gaps || traits_.schedule.question;
  }

  /// Keys that a press moves become exact.
  bool may_renumber() const { return traits_.schedule.closes_gaps || traits_.schedule.question; }

  /// How many of a head's `entries` may be exact between two steps.
  int64_t exact_entries(const SessionLayer& layer, int64_t entries) const {
    if (!layer.rounds() || may_renumber()) return entries;
    const bool judges_late = traits_.schedule.decoding && traits_.schedule.interval == 0;
    const int64_t newest = judges_late ? most_undecided_tokens : exact_newest(layer.exact_format());
    // Those that wait as the prompt is protected stay exact.
    const int64_t waiting = (work_.protects_prompt ? 2 : 1) * (newest + rounding_interval + least_calibrated_entries);
    const int64_t unpressed = layer.is_pressed() && traits_.schedule.whole_context ? step() : 0;
    const int64_t in_tail = layer.cache.tail().entries() / layer.heads();
    const int64_t leading = std::max(exact_sinks, state_.settings.options.protected_tokens);
    return std::min(entries, std::max(leading + waiting, in_tail + rounding_interval) + unpressed);
  }

  int64_t rounded_bytes(const SessionLayer& layer, int64_t entries) const {
    // Rows that have left a window are freed as slack is.
    const int64_t heads = layer.heads();
    const bool slides = entries > 0 && layer.info().sliding_window > 0;
    return (slides ? CachePart::most_rows(entries * heads, heads) : entries * heads) *
           bytes_per_entry(layer.key_format(), layer.value_format(), state_.settings.press ? press_columns : 0);
  }

  /// A calibration serves at least half of its positions, unless a span ends first, and some entry.
  int64_t calibrations_bytes(const SessionLayer& layer, int64_t entries) const {
    if (!layer.rounds()) return 0;
    const int64_t tokens = work_.protected_tokens + work_.context_tokens + work_.question_tokens + work_.new_tokens;
    const int64_t other_spans =
        std::max<int64_t>(0, work_.protected_tokens + work_.context_tokens - work_.longest_span);
    const int64_t count = 3 + 2 * tokens / calibrated_tokens + 2 * other_spans / least_document_tokens;
    return std::min(count, entries * layer.heads()) * calibration_bytes(layer.heads(), layer.shape().head_dim);
  }

  int64_t unrounded_bytes(const SessionLayer& layer) const {
    int64_t entries = 0;
    for (const CachePart& part : layer.cache.rounded()) entries += part.entries();
    return may_renumber() ? entries * CachePart::bytes_per_row(layer.exact_format(), press_columns) : 0;
  }

  /// What rounding a run copies: the rounded part that grows, and what is left of the parts that the run was in.
  int64_t rewritten_by_rounding(const SessionLayer& layer, int64_t entries) const {
    if (!layer.rounds()) return 0;
    const LayerCache& cache = layer.cache;
    int64_t bytes = rounded_bytes(layer, std::min(entries, calibrated_tokens));
    if (cache.progress().horizon > cache.progress().until) bytes += cache.rounded().back().bytes();
    for (const auto& [rows, hold] : cache.sealed())
      bytes += hold != Hold::fixed && rows.coverage().end > cache.progress().until ? rows.bytes() : 0;
    return bytes;
  }

  /// What the one layer that is being worked on takes beyond its share.
  int64_t moving_bytes(const SessionLayer& layer, const HeadPeak& peak) const {
    const int64_t moving = moving_within_window(layer, peak.moving);
    if (!layer.rounds() && layer.cache.rounded().empty()) return layer_bytes(layer, moving);
    const int64_t longest_step = std::max(step(), work_.question_tokens);
    // A press has all that it sees thawed, and copies the survivors.
    const bool thaws = layer.is_pressed() && (acts_later() || (traits_.schedule.context && work_.context_tokens > 0));
    if (thaws) return layer_bytes(layer, moving) * (acts_later() ? 2 : 1);
    const int64_t exact = std::min(moving, exact_entries(layer, moving) + longest_step);
    return layer_bytes(layer, exact);
  }

  /// Of protected tokens, which have slack only while a window moves over them.
  int64_t exact_bytes(const SessionLayer& layer, int64_t tokens) const {
    if (tokens > 0 && layer.info().sliding_window > 0) return layer_bytes(layer, within_window(layer, tokens));
    return tokens * layer.heads() * CachePart::bytes_per_row(layer.exact_format(), 0);
  }

  /// Of a tail with this many for each head.
  int64_t layer_bytes(const SessionLayer& layer, int64_t entries) const {
    const int64_t heads = layer.heads();
    return CachePart::most_rows(entries * heads, heads) *
           CachePart::bytes_per_row(layer.exact_format(), state_.settings.press ? press_columns : 0);
  }

  /// A sealed part that the window has almost left may still take its bytes beside a full tail.
  int64_t within_window(const SessionLayer& layer, int64_t entries) const {
    const int64_t window = layer.info().sliding_window;
    const bool trims_late = layer.is_pressed() && traits_.schedule.whole_context;
    return window == 0 || trims_late ? entries : std::min(entries, 2 * window);
  }

  int64_t moving_within_window(const SessionLayer& layer, int64_t entries) const {
    const int64_t longest_step = std::max(step(), work_.question_tokens);
    return std::min(entries, within_window(layer, entries) + (layer.is_pressed() ? 2 : 1) * longest_step);
  }

  int64_t step() const { return work_.chunk > 0 ? std::min(work_.chunk, work_.longest_span) : work_.longest_span; }

  /// What the press holds through its Runner.
  int64_t working_bytes() const {
    const Schedule& schedule = traits_.schedule;
    const int64_t tokens = std::min({step(), work_.context_tokens, schedule.most_working_tokens});
    int64_t token_bytes = 0;
    for (const SessionLayer& layer : state_.layers)
      token_bytes += layer.is_pressed() ? 2 * layer.heads() * layer.format_of(RowType::bfloat16).bytes() : 0;
    return std::llround(schedule.working_copies * static_cast<double>(tokens * token_bytes));
  }

  HeadPeak unpressed_peak(int64_t entries) const {
    const int64_t all = entries + work_.context_tokens + work_.question_tokens + work_.new_tokens;
    return {all, all};
  }

  /// How many entries of the cache's type take the bytes that are left of the context.
  int64_t shrunk_context(const SessionLayer& layer) const {
    constexpr double most_sure_shrink = 16;  // Beyond it, a short span keeps more than its share.
    if (traits_.schedule.shrink == 1 || step() < Workload::least_shrinking_tokens) return work_.context_tokens;
    const int64_t bytes = (work_.context_tokens - work_.short_span_tokens) * 2 * layer.exact_format().bytes();
    const double left = static_cast<double>(bytes) / std::min(traits_.schedule.shrink, most_sure_shrink);
    return work_.short_span_tokens +
           static_cast<int64_t>(left) / bytes_per_entry(layer.key_format(), layer.value_format(), 0);
  }

  int64_t after_context(const SessionLayer& layer, int64_t entries) const {
    const std::optional<Budget>& budget = traits_.context_budget;
    const int64_t all = entries + work_.context_tokens;
    if (!budget || work_.context_tokens == 0) return entries + shrunk_context(layer);
    const int64_t kept = traits_.bounds_all_spans() ? budget->kept(all) : entries + budget->kept(work_.context_tokens);
    return std::min(all, kept + state_.settings.options.protected_tokens);
  }

  int64_t after_answer(int64_t context) const {
    const int64_t prompt = context + work_.question_tokens - protected_question();
    const std::optional<int64_t> target = traits_.decoding_budget ? traits_.decoding_budget->as_count() : std::nullopt;
    if (!target || traits_.schedule.interval == 0) return prompt + work_.new_tokens;
    if (work_.protects_prompt) return prompt + std::min(work_.new_tokens, *target + traits_.schedule.interval);
    const int64_t after_compression = *target + state_.settings.options.protected_tokens;
    const int64_t interval = traits_.schedule.interval;
    // A later turn may begin just before a compression, and its reply just after.
    if (state_.settings.is_chat)
      return std::max(prompt, after_compression + interval + work_.question_tokens) + interval;
    return std::min(prompt + work_.new_tokens, std::max(prompt, after_compression) + traits_.schedule.interval);
  }

  HeadPeak pressed_peak(const SessionLayer& layer, int64_t entries) const {
    const int64_t context = after_context(layer, entries);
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
  Workload work_;
  std::optional<ChatBounds> bounds_;
};

}  // namespace

ExpectedPeak expected_peak(const Session& session, const PressTraits& traits, const Workload& work) {
  return PeakEstimate(state_of(session), traits, work).expect();
}

ExpectedPeak expected_peak(const Session& session, const Workload& work) {
  return expected_peak(session, state_of(session).settings.traits, work);
}

int64_t most_further_tokens(const Session& session) {
  return session.schedule().closes_gaps ? most_renumbered_tokens : session.room();
}

}  // namespace kvpress::detail
