#pragma once

#include <optional>

#include "store/journal.hpp"

namespace kvpress::detail {

/// The lines of an evaluation's samples.jsonl. A process that works alone holds that file throughout. Ranks take turns
/// with it, and meanwhile each writes samples.rank{rank}.jsonl, which the next to take a turn moves in once it is free.
class SweepJournal {
 public:
  /// Takes a turn, for which one of several ranks waits.
  SweepJournal(const std::filesystem::path& folder, bool is_one_of_several);

  /// Whether the folder has any line.
  static bool has_lines(const std::filesystem::path& folder);

  /// Those of samples.jsonl at the start of the turn.
  const std::vector<Record>& lines() const { return lines_; }
  /// Whether another rank was at work then.
  bool has_busy_ranks() const { return has_busy_ranks_; }

  void append(const OrderedJson& line) { journal_->append(line); }
  void replace(std::span<const OrderedJson> lines) { journal_->replace(lines); }
  /// Ends the turn. From now on, append() goes to the rank's own file.
  void go_on_as(int64_t rank);

 private:
  void take_in_free_ranks();

  std::filesystem::path folder_;
  std::optional<File> turn_;
  std::optional<Journal> journal_;
  std::vector<Record> lines_;
  bool has_busy_ranks_ = false;
};

}  // namespace kvpress::detail
