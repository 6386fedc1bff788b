#include <fmt/format.h>

#include <kvpress/ops/rows.hpp>
#include <kvpress/presses/auto.hpp>

#include "auto/chunk_study.hpp"
#include "auto/exam.hpp"

namespace kvpress::fitting {
namespace {

/// Beyond 4 bits, each with the share of the entries that it must leave room for. Keys gain far more than values.
constexpr std::array<std::pair<Widths, double>, 2> wider_choices{
    {{{RowType::int8, RowType::int8}, 0.5}, {{RowType::int8, RowType::int4}, 0.28}}};

/// One way to compress a span.
struct Candidate {
  double shrink = 1;
  Widths widths;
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
    return std::clamp(shrink * factor, least_shrink * of_16_bits_, most_shrink);
  }

 private:
  // On prose, the loss is about typical_loss × (shrink / typical_shrink) ^ growth.
  static constexpr double typical_shrink = 14;
  static constexpr double typical_loss = 0.01;
  static constexpr double growth = 1.6;
  static constexpr double aim = 0.8;
  static constexpr double least_shrink = 1.5;  ///< All entries fit, in 8 bits.
  static constexpr double most_shrink = 64;

  double max_kl_;
  double of_16_bits_;
};

class AutoRun {
 public:
  AutoRun(Runner& runner, EntryRange entries) : runner_(runner), entries_(entries) {}

  /// One chunk's study is held at a time, and the exam's logits only after them.
  Candidate with_shrink(double shrink) const {
    Candidate candidate = blank(shrink);
    for (const EntryRange& chunk : chunks())
      ChunkStudy(runner_, chunk).compress(shrink, candidate.widths, candidate.replacements);
    if (const Exam exam(runner_, entries_); exam.can_measure()) candidate.loss = exam.loss_with(candidate.replacements);
    return candidate;
  }

  /// The smallest that was measured to lose at most `max_kl`, if any was. A trial costs about two prefills, so the
  /// search ends with the first that passes, unless that is the very first and has much room left.
  std::optional<Candidate> with_loss(const Exam& exam, double max_kl) const {
    constexpr int most_trials = 6;
    constexpr double much_room_below = 0.6;
    std::vector<ChunkStudy> studies;
    for (const EntryRange& chunk : chunks()) studies.emplace_back(runner_, chunk);

    const ShrinkGuess guess(layer().model(), max_kl);
    double shrink = guess.first();
    std::optional<Candidate> best;
    for (int trial = 0; trial < most_trials; ++trial) {
      Candidate candidate = blank(shrink);
      for (const ChunkStudy& study : studies) study.compress(shrink, candidate.widths, candidate.replacements);
      const double loss = exam.loss_with(candidate.replacements);
      candidate.loss = loss;
      if (loss <= max_kl) best = std::move(candidate);
      const bool has_room = trial == 0 && loss < much_room_below * max_kl;
      const double next = guess.after(shrink, loss);
      if ((best && !has_room) || next == shrink) break;
      shrink = next;
    }
    return best;
  }

  Choice adopt(const Candidate& candidate) const {
    const Choice choice = choice_for(candidate);
    runner_.adopt(candidate.replacements);
    runner_.report(choice);
    return choice;
  }

  void leave_exact() const {
    for (Layer& own : runner_.layers()) editing::keep_exact(own);
    const auto entry_bytes = [](const Layer& own) {
      return bytes_per_entry(own.format(), own.format(), own.column_count());
    };
    runner_.report({.tokens = entries_.size(),
                    .bytes = entries_.size() * sum_over_heads(entry_bytes),
                    .uncompressed_bytes = entries_.size() * sum_over_heads(uncompressed_entry_bytes),
                    .key_type = layer().format().type,
                    .value_type = layer().format().type,
                    .expected_kl = 0});
  }

 private:
  Choice choice_for(const Candidate& candidate) const {
    int64_t kept = 0;
    int64_t bytes = 0;
    for (size_t i = 0; i < candidate.replacements.size(); ++i) {
      const Layer& own = runner_.layers()[i];
      const Replacement& replacement = candidate.replacements[i];
      const int64_t sinks = replacement.exact.ids.size(0);
      kept += sinks;
      bytes += sinks * exact_entry_bytes(own);
      for (const RoundedBlock& block : replacement.rounded) {
        kept += block.entries.ids.size(0);
        bytes += block.entries.ids.size(0) * rounded_entry_bytes(own, candidate.widths);
        bytes += static_cast<int64_t>(block.calibration.nbytes());
      }
    }
    return {.tokens = entries_.size(),
            .bytes = bytes,
            .uncompressed_bytes = entries_.size() * sum_over_heads(uncompressed_entry_bytes),
            .kept = static_cast<double>(kept) / static_cast<double>(entry_count()),
            .key_type = candidate.widths.keys,
            .value_type = candidate.widths.values,
            .expected_kl = candidate.loss};
  }

  const Layer& layer() const { return runner_.layers().front(); }
  int64_t sum_over_heads(const std::function<int64_t(const Layer&)>& of_a_head) const {
    int64_t sum = 0;
    for (const Layer& own : runner_.layers()) sum += own.heads() * of_a_head(own);
    return sum;
  }
  int64_t entry_count() const {
    return sum_over_heads([&](const Layer&) { return entries_.size(); });
  }
  std::vector<EntryRange> chunks() const { return entries_.split(AutoPress::most_fitted_tokens); }

  /// The widest that leave room for enough entries. From there on, evicting more loses more than rounding does.
  Widths widths_for(double shrink) const {
    const double bytes_for_a_token = static_cast<double>(sum_over_heads(uncompressed_entry_bytes)) / shrink;
    for (const auto& [widths, least_share] : wider_choices) {
      const int64_t rounded = sum_over_heads([&](const Layer& own) { return rounded_entry_bytes(own, widths); });
      if (bytes_for_a_token >= least_share * static_cast<double>(rounded)) return widths;
    }
    return {RowType::int4, RowType::int4};
  }

  /// With no entries yet.
  Candidate blank(double shrink) const {
    Candidate candidate{shrink, widths_for(shrink)};
    for (const Layer& own : runner_.layers()) {
      const at::Tensor none = ops::empty_rows(0, own.format(), own.device());
      candidate.replacements.push_back({{at::empty({0}, at::kLong), none, none}});
    }
    return candidate;
  }

  Runner& runner_;
  EntryRange entries_;
};

}  // namespace
}  // namespace kvpress::fitting

namespace kvpress {

void AutoPress::after_context(Runner& runner) const {
  const Layer& layer = runner.layers().front();
  const fitting::EntryRange entries = fitting::open_entries(runner);
  if (entries.size() < least_tokens)
    return layer.warn(fmt::format("auto does not compress a document, turn or chunk of under {} tokens", least_tokens));

  const fitting::AutoRun run(runner, entries);
  if (shrink) {
    const Choice choice = run.adopt(run.with_shrink(*shrink));
    if (choice.shrink() < *shrink)
      layer.warn(fmt::format("auto keeps more of a text that is too short to become {} times smaller", *shrink));
    return;
  }
  const fitting::Exam exam(runner, entries);
  if (!exam.can_measure()) refuse("max_kl needs a model whose passes fill Pass::logits; give shrink instead");
  const double limit = max_kl.value_or(default_max_kl);
  if (const std::optional<fitting::Candidate> found = run.with_loss(exam, limit)) {
    run.adopt(*found);
  } else {
    run.leave_exact();
    layer.warn(fmt::format("auto found no smaller cache that loses at most {}, and left a text as it is", limit));
  }
}

}  // namespace kvpress
