#pragma once

#include "reasoning/roles.hpp"
#include "store/journal.hpp"

namespace kvpress::detail {

/// A rank's output, which has each row once for each method. A row is on disk when write() returns, and a later run
/// goes on where this one stopped.
class LessonFile {
 public:
  /// `settings` are those of each method. The output may lack some of them, but may have no other. Throws, and changes
  /// nothing, if it was made with other settings, other rows or another world size, or if another process is writing
  /// it.
  LessonFile(const std::filesystem::path& out, const reasoning::Rank& rank, std::vector<Json> settings,
             std::span<const reasoning::Row> rows);

  const std::filesystem::path& path() const { return path_; }
  /// They point into the rows that were given.
  const std::vector<Lesson>& pending() const { return pending_; }
  void write(size_t method, const reasoning::Row& row);

 private:
  using RowsByIndex = std::map<int64_t, const reasoning::Row*>;

  void keep_unused_mem_len(const Field& meta);
  std::optional<size_t> method_of(const Field& meta) const;
  /// Why the line cannot be kept. Empty if it can.
  std::string difference(const Field& line, const RowsByIndex& rows) const;
  /// Returns the line's row and method.
  std::pair<int64_t, size_t> check(const Record& record, const RowsByIndex& rows);

  std::filesystem::path path_;
  reasoning::Rank rank_;
  std::vector<Json> settings_;
  std::map<int64_t, std::string> digests_;
  std::vector<Lesson> pending_;
  std::optional<Journal> journal_;
};

}  // namespace kvpress::detail
