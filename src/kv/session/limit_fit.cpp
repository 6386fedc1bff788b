#include <kvpress/press/scorer_press.hpp>
#include <numeric>
#include <ranges>

#include "core/fail.hpp"
#include "session/byte_plan.hpp"
#include "session/state.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t least_chunk = 16;
constexpr int64_t ratio_steps = 1000;

class LimitFit {
 public:
  LimitFit(Session& session, const Workload& work)
      : session_(session), state_(state_of(session)), limit_(state_.settings.options.cache_limit), work_(work) {}

  int64_t run() {
    const PressTraits& traits = state_.settings.traits;
    if (limit_ == 0) {
      const bool needs_chunks = traits.schedule.closes_gaps && traits.counts_context() &&
                                work_.protected_tokens + work_.context_tokens > state_.room();
      return work_.chunk == 0 && needs_chunks ? quarter_of(state_.model().max_positions) : work_.chunk;
    }
    if (state_.settings.tends_chat()) {  // It has its chat_bounds().
      check_protected_spans();
      return work_.chunk;
    }
    const bool lacks_budget =
        dynamic_cast<const BudgetedPress*>(state_.settings.press.get()) != nullptr && !state_.settings.press->target();
    if (fits(traits)) {
      if (lacks_budget && traits.schedule.context) choose(Budget::ratio(0));
      return work_.chunk;
    }
    if (traits.schedule.context) {
      work_.chunk = work_.chunk > 0 ? std::min(work_.chunk, largest_chunk()) : largest_chunk();
      // The longest answer that is allowed is seldom given, so it gets no more than half.
      work_.new_tokens = std::min({work_.new_tokens, capacity() / 2, state_.model().max_positions / 2});
    }
    // The budget that the user asked for is worth smaller chunks. One that the limit chooses is not.
    const bool is_asked = !lacks_budget && !state_.settings.limit_chose_budget;
    const int64_t least = std::max(work_.chunk / 4, chooses_own_size() ? Workload::least_shrinking_tokens : 0);
    if (is_asked ? fit_by_chunks(traits, least) : !lacks_budget && fits(traits)) return work_.chunk;

    if (takes_budget()) {
      lower_budget();
    } else if (!traits.schedule.context) {
      check_unpressed_context();
    }
    // Whatever still does not fit is stopped by the limit itself.
    return work_.chunk;
  }

 private:
  static int64_t quarter_of(int64_t tokens) { return std::max(least_chunk, tokens / 4); }

  /// Of one token, once it is older.
  static int64_t token_bytes(const SessionLayer& layer) {
    return layer.heads() * bytes_per_entry(layer.key_format(), layer.value_format(), 0);
  }
  static int64_t exact_token_bytes(const SessionLayer& layer) {
    return layer.heads() * CachePart::bytes_per_row(layer.exact_format(), 0);
  }

  /// The entries a head that the limit could hold, with nothing else.
  int64_t capacity(int64_t (*bytes_in)(const SessionLayer&) = token_bytes) const {
    return limit_ /
           std::transform_reduce(state_.layers.begin(), state_.layers.end(), int64_t{0}, std::plus(), bytes_in);
  }

  /// A chunk that waits for a press of the whole context is not rounded yet, in any layer.
  int64_t chunk_capacity() const {
    return capacity(state_.settings.traits.schedule.whole_context ? exact_token_bytes : token_bytes);
  }

  /// As `auto` does. Such a press gains little from a short chunk, and leaves a very short one whole.
  bool chooses_own_size() const { return state_.settings.traits.schedule.whole_context && !takes_budget(); }

  /// It leaves most of the limit to the entries that stay.
  int64_t largest_chunk() const {
    const int64_t room = std::min(chunk_capacity(), state_.model().max_positions);
    if (!chooses_own_size()) return quarter_of(room);
    // With less room than it would like, such a press makes do with about as much as the chunk takes.
    const int64_t parts = state_.settings.traits.schedule.working_copies > 0 ? 8 : 4;
    return std::max({least_chunk, room / parts, 2 * std::min(room, Workload::least_shrinking_tokens) / parts});
  }

  bool fits(const PressTraits& traits) const {
    const ExpectedPeak peak = expected_peak(session_, traits, work_);
    return peak.bytes() <= limit_ && (!traits.schedule.closes_gaps || peak.reach <= state_.model().max_positions);
  }

  /// Halves the chunk, down to `least`, until the work fits. If it never does, the chunk stays as it was.
  bool fit_by_chunks(const PressTraits& traits, int64_t least) {
    const int64_t before = work_.chunk;
    while (!fits(traits) && work_.chunk > std::max(least, least_chunk)) work_.chunk /= 2;
    if (fits(traits)) return true;
    work_.chunk = before;
    return false;
  }

  /// The budgets to choose from are numbered from 1, the tightest.
  Budget budget(int64_t number) const {
    // A press that cannot evict from earlier spans would refuse a count when the next one comes.
    if (!state_.settings.traits.needs_whole_context) return Budget::count(number);
    return Budget::ratio(static_cast<double>(ratio_steps - number) / ratio_steps);
  }

  PressTraits traits_with(int64_t number) const { return traits_of(state_.settings.press.with(budget(number))); }

  static const std::optional<Budget>& budget_of(const PressTraits& traits) {
    return traits.schedule.context ? traits.context_budget : traits.decoding_budget;
  }

  bool takes_budget() const {
    const Schedule& schedule = state_.settings.traits.schedule;
    if (schedule.context ? work_.context_tokens == 0 : schedule.interval == 0) return false;
    try {
      return budget_of(traits_with(1)).has_value();
    } catch (const TakesNoBudget&) {
      return false;
    }
  }

  void lower_budget() {
    const PressTraits tightest = traits_with(1);
    if (fit_by_chunks(tightest, least_chunk)) {
      const auto numbers = std::views::iota(
          int64_t{1}, 1 + (tightest.needs_whole_context ? ratio_steps : std::max<int64_t>(1, capacity())));
      const auto still_fits = [&](int64_t number) { return fits(traits_with(number)); };
      const auto last_fitting = std::ranges::prev(std::ranges::partition_point(numbers, still_fits));
      return choose(budget(*last_fitting));
    }
    if (tightest.schedule.context) {
      const bool is_stuck = tightest.needs_whole_context && state_.first_pressed_layer().cache.unfixed_tokens() > 0;
      refuse(expected_peak(session_, tightest, work_).bytes(),
             is_stuck ? "this press cannot evict from earlier documents and turns, so start with a higher ratio, or "
                        "take one such as snapkv"
                      : "that is with all evicted that can be, so raise it or ask for shorter answers");
    }
    // The estimate is cautious. If the answer does reach its first compression, a small target lets it go on.
    check_unpressed_context();
    const int64_t small = quarter_of(capacity());
    if (state_.settings.traits.decoding_budget->kept(std::numeric_limits<int32_t>::max()) > small)
      choose(Budget::count(small));
  }

  void choose(Budget chosen) {
    const std::optional<Budget>& before = budget_of(state_.settings.traits);
    if (before && before->as_ratio() != 0.0 && !state_.settings.limit_chose_budget)
      state_.remarks.warn("the cache limit has lowered the press's budget");
    state_.set_budget(chosen);
    state_.settings.limit_chose_budget = true;
  }

  /// Throws if the context's entries alone pass the limit.
  void check_unpressed_context() const {
    const int64_t end = state_.cursor.tokens_seen + work_.protected_tokens + work_.context_tokens;
    int64_t bytes = 0;
    for (const SessionLayer& layer : state_.layers)
      bytes += (end - std::max(state_.cursor.tokens_seen, layer.info().first_visible(end))) * token_bytes(layer);
    if (bytes > limit_) refuse(bytes, "raise it, or give a press that compresses the context");
  }

  void check_protected_spans() const {
    int64_t bytes = 0;
    for (const SessionLayer& layer : state_.layers)
      bytes += layer.info().sliding_window == 0 ? work_.protected_tokens * exact_token_bytes(layer) : 0;
    if (bytes > limit_) refuse(bytes, "that is for the protected text alone");
  }

  [[noreturn]] void refuse(int64_t needed, std::string_view advice) const {
    fail<OverCacheLimit>("the cache needs about {} bytes, which is above its limit of {}; {}", needed, limit_, advice);
  }

  Session& session_;
  Session::State& state_;
  int64_t limit_;
  Workload work_;
};

}  // namespace

int64_t fit_to_limits(Session& session, const Workload& work) { return LimitFit(session, work).run(); }

}  // namespace kvpress::detail
