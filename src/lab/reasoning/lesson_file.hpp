#pragma once

#include "reasoning/lessons.hpp"
#include "reasoning/rows.hpp"
#include "store/store.hpp"

namespace kvpress::detail {

/// A rank's output, which has each row once for each method. A later run goes on where this one stopped.
class LessonFile {
 public:
  /// Reads what is there. Throws if another process is writing it.
  LessonFile(const std::filesystem::path& out, const Rank& rank);

  /// See Store::take_lines().
  const std::vector<StoredRow>& stored() const { return stored_; }
  /// This rank's share of what is still to do, pointing into `rows`. `settings` are those of each method; the output
  /// may lack some of them, but may have no other. Throws, and changes nothing, if it was made with other settings,
  /// other rows or another world size.
  std::vector<Lesson> resume(std::vector<Json> settings, std::span<const reasoning::Row> rows);
  /// After resume().
  void write(size_t method, const reasoning::Row& row);

 private:
  std::optional<size_t> method_of(const StoredRow& stored);
  /// Why the row cannot be kept. Empty if it can.
  std::string difference(const StoredRow& stored, std::optional<size_t> method) const;

  Rank rank_;
  Store store_;
  std::vector<StoredRow> stored_;
  std::vector<Json> settings_;
  std::map<int64_t, const reasoning::Row*> sources_;  ///< By index
};

}  // namespace kvpress::detail
