#pragma once

#include "core/files.hpp"
#include "pipeline/data/records.hpp"

namespace kvpress::detail {

/// A JSON Lines file that grows by whole lines, whatever interrupts it. One process may have it open.
class Journal {
 public:
  explicit Journal(const std::filesystem::path& path);

  /// The whole lines that were there. A last line that was cut off is left out, and goes with the first append().
  const std::vector<Record>& lines() const { return lines_; }
  void append(const OrderedJson& line);
  /// Removes a last line that was cut off.
  void repair() const;

  /// The whole lines of a journal that may be in use.
  static std::vector<Record> read(const std::filesystem::path& path);

 private:
  File file_;
  std::vector<Record> lines_;
  int64_t whole_bytes_ = 0;
};

/// The first key whose values differ, with both, for an error message. Empty if the objects are equal.
std::string first_difference(const Json& stored, const Json& wanted);

}  // namespace kvpress::detail
