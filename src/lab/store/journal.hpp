#pragma once

#include <kvpress/core/error.hpp>
#include <memory>

#include "core/files.hpp"
#include "data/records.hpp"

namespace kvpress::detail {

class JournalInUse : public InputError {
 public:
  using InputError::InputError;
};

/// A JSON Lines file that grows by whole lines, whatever interrupts it. One process may have it open.
class Journal {
 public:
  explicit Journal(const std::filesystem::path& path);

  /// The whole lines that were there. A last line that was cut off is left out, and goes with the first append().
  std::vector<Record> take_lines() { return std::move(lines_); }
  void append(std::span<const OrderedJson> lines);
  /// Puts `lines` in the place of all that the file holds, atomically.
  void replace(std::span<const Record> lines);
  /// Removes a last line that was cut off.
  void repair() const;

  /// The whole lines of a journal that may be in use.
  static std::vector<Record> read(const std::filesystem::path& path);

 private:
  void open();

  std::filesystem::path path_;
  std::unique_ptr<File> file_;
  std::vector<Record> lines_;
  int64_t whole_bytes_ = 0;
};

}  // namespace kvpress::detail
