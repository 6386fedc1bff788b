#pragma once

#include <set>

#include "store/journal.hpp"
#include "store/ranks.hpp"

namespace kvpress::detail {

/// The lines of a long run: they survive a kill, and several ranks add to them at once. A run opens the store, checks
/// that it may go on from the lines, and only then begins to append.
class Store {
 public:
  enum class Layout {
    /// Each rank has its rank_path() for good.
    by_rank,
    /// All lines end up in STEM.jsonl. A process that works alone holds that file throughout. Ranks take turns with it,
    /// and meanwhile each writes its rank_path(), which the next to take a turn moves in once it is free.
    merged
  };

  /// Under `merged` this takes a turn, for which one of several ranks waits.
  Store(std::filesystem::path stem, Layout layout, const Rank& rank);

  static bool has_lines(const std::filesystem::path& stem, Layout layout);

  /// Under `merged`, all but those of ranks that are at work. Under `by_rank`, this rank's and those that they must
  /// agree with: of the first rank that has any, which come first, and of a rank that a larger world has left behind.
  std::vector<Record> take_lines() { return std::move(lines_); }
  /// Whether `merged` found another rank at work.
  bool has_busy_ranks() const { return has_busy_ranks_; }
  /// Under `merged`, and before begin().
  void replace(std::span<const Record> lines) { journal_->replace(lines); }

  /// Opens the file that this rank appends to, and ends its turn.
  void begin();
  /// The line is on disk when this returns.
  void append(const OrderedJson& line) { journal_->append({&line, 1}); }

 private:
  void read_ranks();
  void take_turn();
  void move_in(const std::filesystem::path& file, std::set<Json>& known);

  std::filesystem::path stem_;
  Rank rank_;
  std::optional<File> turn_;
  std::optional<Journal> journal_;
  std::vector<Record> lines_;
  bool has_busy_ranks_ = false;
};

/// The fields of a `merged` line that say how it was measured. With its `sample`, they tell it from all others.
Json variant_of(const Json& line);

}  // namespace kvpress::detail
