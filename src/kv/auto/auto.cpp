#include <fmt/format.h>

#include <kvpress/presses/auto.hpp>

#include "auto/chunk_study.hpp"
#include "auto/exam.hpp"
#include "auto/older_turns.hpp"

namespace kvpress::fitting {
namespace {

/// One way to compress a span.
struct Candidate {
  double shrink = 1;
  std::vector<Replacement> replacements;
  std::optional<double> loss;
};

/// Where to look for the size that has a given loss. A guess only saves trials: the exam decides.
class ShrinkGuess {
 public:
  ShrinkGuess(const ModelInfo& model, double max_kl)
      : max_kl_(max_kl), of_16_bits_(static_cast<double>(at::elementSize(model.dtype)) / 2) {}

  double first() const { return after(typical_shrink * of_16_bits_, typical_loss); }

  /// Aims a little under the limit, given that `shrink` had `loss`.
  double after(double shrink, double loss) const {
    const double factor = std::pow(aim * max_kl_ / std::max(loss, 1e-12), 1 / growth);
    return std::clamp<double>(shrink * factor, least_shrink * of_16_bits_, AutoPress::most_shrink);
  }

 private:
  // On prose, the loss is about typical_loss × (shrink / typical_shrink) ^ growth.
  static constexpr double typical_shrink = 18;
  static constexpr double typical_loss = 0.01;
  static constexpr double growth = 1.8;
  static constexpr double aim = 0.8;
  static constexpr double least_shrink = 1.5;  ///< All entries fit, in 8 bits.

  double max_kl_;
  double of_16_bits_;
};

/// What the session's last exam passed. It serves for further chunks and turns, unless they are denser.
class LastExam {
 public:
  explicit LastExam(Runner& runner)
      : shrink_(runner.layers().front().state().counter("auto.passed_shrink")),
        unmet_score_(runner.layers().front().state().counter("auto.passed_score")) {}

  void note(double shrink, double unmet_score) {
    shrink_ = std::llround(shrink * unit);
    unmet_score_ = std::llround(unmet_score * unit);
  }
  /// Below 1 if there has been none.
  double shrink() const { return static_cast<double>(shrink_) / unit; }
  bool covers(double unmet_score) const { return unmet_score * unit <= 1.15 * static_cast<double>(unmet_score_); }

 private:
  static constexpr double unit = 1e9;  // Counters are whole numbers.

  int64_t& shrink_;
  int64_t& unmet_score_;
};

class AutoRun {
 public:
  explicit AutoRun(Runner& runner) : runner_(runner), range_(open_range(runner)) {}

  /// One chunk's study is held at a time.
  Candidate with_shrink(double shrink) const {
    Candidate candidate{shrink, empty_replacements(runner_)};
    for (const TokenRange chunk : chunks()) {
      const int64_t bytes = bytes_for(chunk, shrink);
      const int64_t held = bytes_of(runner_, candidate.replacements);
      const ChunkStudy study(runner_, {chunk, text_to_reread(runner_, chunk), bytes}, held);
      study.compress(bytes, candidate.replacements, held + study.bytes());
    }
    runner_.hold(bytes_of(runner_, candidate.replacements));
    // Here the exam decides nothing, so a document has a short one, and a chat none.
    if (!runner_.prompt().earlier.empty() || runner_.chat() != nullptr) return candidate;
    if (const Exam exam(runner_, range_, Exam::short_length); exam.can_measure())
      candidate.loss = exam.loss_with(candidate.replacements);
    return candidate;
  }

  /// The smallest that was measured to lose at most `max_kl`, if any was. A trial costs about two prefills, so the
  /// search ends with the first that passes, unless that is the very first and has much room left.
  std::optional<Candidate> with_loss(double max_kl) {
    constexpr int most_trials = 6;
    constexpr double much_room_below = 0.5;
    for (const TokenRange chunk : chunks())
      studies_.emplace_back(runner_, Chunk{chunk, text_to_reread(runner_, chunk)}, study_bytes());
    LastExam last(runner_);
    const bool goes_on = !runner_.prompt().earlier.empty() || runner_.chat() != nullptr;
    if (goes_on && last.shrink() > 1 && last.covers(unmet_score(last.shrink()))) return from_studies(last.shrink());

    const Exam exam(runner_, range_, Exam::full_length);
    if (!exam.can_measure())
      throw InputError("auto: max_kl needs a model whose passes fill Pass::logits; give shrink instead");
    const ShrinkGuess guess(layer().model(), max_kl);
    double shrink = guess.first();
    std::optional<Candidate> best;
    for (int trial = 0; trial < most_trials; ++trial) {
      Candidate candidate = from_studies(shrink, best ? bytes_of(runner_, best->replacements) : 0);
      const double loss = exam.loss_with(candidate.replacements);
      candidate.loss = loss;
      const double next = guess.after(shrink, loss);
      const bool is_last = next == shrink || trial + 1 == most_trials;
      // A limit could not make an exact block smaller later on.
      if (loss <= max_kl || (is_last && !best && is_bounded_chat())) best = std::move(candidate);
      const bool has_room = trial == 0 && loss < much_room_below * max_kl;
      if ((best && !has_room) || is_last) break;
      shrink = next;
    }
    if (best) last.note(best->shrink, unmet_score(best->shrink));
    return best;
  }

  Choice adopt(const Candidate& candidate) {
    const Choice choice = choice_for(candidate);
    studies_.clear();
    runner_.hold(0);
    runner_.adopt(candidate.replacements);
    runner_.report(choice);
    return choice;
  }

  void leave_exact() const {
    int64_t token_bytes = 0;
    for (Layer& own : runner_.layers()) {
      editing::keep_exact(own);
      token_bytes += own.heads() * bytes_per_entry(own.format(), own.format(), own.column_count());
    }
    runner_.report({.tokens = range_.size(),
                    .bytes = range_.size() * token_bytes,
                    .uncompressed_bytes = bytes_for(range_, 1),
                    .key_type = layer().format().type,
                    .value_type = layer().format().type,
                    .expected_kl = 0});
  }

 private:
  const Layer& layer() const { return runner_.layers().front(); }
  std::vector<TokenRange> chunks() const { return range_.split(AutoPress::most_fitted_tokens); }
  bool is_bounded_chat() const { return runner_.chat() != nullptr && runner_.chat()->longest_chunk(); }

  int64_t bytes_for(TokenRange range, double shrink) const {
    return static_cast<int64_t>(static_cast<double>(range.size() * uncompressed_token_bytes(runner_)) / shrink);
  }

  int64_t study_bytes() const {
    int64_t bytes = 0;
    for (const ChunkStudy& study : studies_) bytes += study.bytes();
    return bytes;
  }

  double unmet_score(double shrink) const {
    double sum = 0;
    for (const ChunkStudy& study : studies_) sum += study.unmet_score(bytes_for(study.range(), shrink));
    return sum / static_cast<double>(studies_.size());
  }

  Candidate from_studies(double shrink, int64_t held_bytes = 0) const {
    Candidate candidate{shrink, empty_replacements(runner_)};
    for (const ChunkStudy& study : studies_) {
      study.compress(bytes_for(study.range(), shrink), candidate.replacements,
                     held_bytes + study_bytes() + bytes_of(runner_, candidate.replacements));
    }
    return candidate;
  }

  Choice choice_for(const Candidate& candidate) const {
    int64_t heads = 0;
    for (const Layer& own : runner_.layers()) heads += own.heads();
    int64_t kept = 0;
    std::map<RowType, int64_t> by_type;
    for (const Replacement& replacement : candidate.replacements) {
      kept += replacement.exact.ids.size(0);
      for (const RoundedBlock& block : replacement.rounded) {
        kept += block.entries.ids.size(0);
        by_type[block.key_format.type] += block.entries.ids.size(0);
      }
    }
    const RowType type =
        std::ranges::max_element(by_type, {}, [](const auto& counted) { return counted.second; })->first;
    return {.tokens = range_.size(),
            .bytes = bytes_of(runner_, candidate.replacements),
            .uncompressed_bytes = bytes_for(range_, 1),
            .kept = static_cast<double>(kept) / static_cast<double>(heads * range_.size()),
            .key_type = type,
            .value_type = type,
            .expected_kl = candidate.loss};
  }

  Runner& runner_;
  TokenRange range_;
  std::vector<ChunkStudy> studies_;  ///< Of all chunks, for with_loss()
};

}  // namespace
}  // namespace kvpress::fitting

namespace kvpress {

void AutoPress::after_context(Runner& runner) const {
  const Layer& layer = runner.layers().front();
  if (ChatHistory* const chat = runner.chat()) {
    fitting::make_room(runner, *chat);
    // An exam takes as long as several short blocks do.
    fitting::let_turns_wait(runner, *chat, shrink ? 96 : 256);
  }
  const int64_t tokens = fitting::open_range(runner).size();
  const bool stands_alone = runner.chat() == nullptr && runner.later_tokens() == 0 && runner.prompt().earlier.empty();
  if (stands_alone && tokens < least_tokens)
    return layer.warn(fmt::format("auto does not compress a text of under {} tokens", least_tokens));
  if (tokens * fitting::uncompressed_token_bytes(runner) <= fitting::least_bytes_of_a_chunk(runner)) {
    if (runner.chat() == nullptr) layer.warn("auto does not compress chunks that are this short");
    return;
  }
  fitting::remember_text(runner);

  fitting::AutoRun run(runner);
  if (shrink) {
    const Choice choice = run.adopt(run.with_shrink(*shrink));
    if (choice.shrink() < *shrink)
      layer.warn(fmt::format("auto keeps more of a text that is too short to become {} times smaller", *shrink));
    return;
  }
  const double limit = max_kl.value_or(default_max_kl);
  const std::optional<fitting::Candidate> found = run.with_loss(limit);
  if (!found) {
    run.leave_exact();
    return layer.warn(
        fmt::format("auto found no smaller cache that loses at most {}, and left a text as it is", limit));
  }
  run.adopt(*found);
  if (found->loss > limit) layer.warn(fmt::format("the cache limit has made auto lose more than {}", limit));
}

}  // namespace kvpress
