#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace kvpress::detail {

/// The sizes and last uses of a folder's files that have one ending, so that making room does not read the folder.
/// Other processes may add, use and remove files, so it is read again each time that this one has added a sixteenth.
class FolderIndex {
 public:
  FolderIndex(std::filesystem::path folder, std::string ending, int64_t limit);

  int64_t bytes() const { return bytes_; }
  void read_folder();
  /// For a file that has just been written.
  void add(const std::filesystem::path& file);
  void remove(const std::filesystem::path& file);
  /// Removes the least recently used files.
  void trim(int64_t most_bytes);

  /// A file's time says when it was last used.
  static void mark_used(const std::filesystem::path& file);

 private:
  using ByAge = std::multimap<std::filesystem::file_time_type, std::string>;
  struct Entry {
    ByAge::iterator age;
    int64_t bytes;
  };

  void forget(const std::string& name);
  /// Brings the entry of that file up to date.
  void look_at(const std::string& name);

  std::filesystem::path folder_;
  std::string ending_;
  int64_t limit_;
  std::map<std::string, Entry> entries_;
  ByAge by_age_;
  int64_t bytes_ = 0;
  // Since the folder was read.
  int64_t added_files_ = 0;
  int64_t added_bytes_ = 0;
};

}  // namespace kvpress::detail
