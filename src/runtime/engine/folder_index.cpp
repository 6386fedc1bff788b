#include "engine/folder_index.hpp"

namespace kvpress::detail {

FolderIndex::FolderIndex(std::filesystem::path folder, std::string ending, int64_t limit)
    : folder_(std::move(folder)), ending_(std::move(ending)), limit_(limit) {
  read_folder();
}

void FolderIndex::mark_used(const std::filesystem::path& file) {
  std::error_code ignored;
  last_write_time(file, std::filesystem::file_time_type::clock::now(), ignored);
}

void FolderIndex::read_folder() {
  entries_.clear();
  by_age_.clear();
  bytes_ = added_files_ = added_bytes_ = 0;
  std::error_code gone;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(folder_, gone)) {
    if (entry.path().native().ends_with(ending_)) look_at(entry.path().filename());
  }
}

void FolderIndex::forget(const std::string& name) {
  if (const auto known = entries_.extract(name)) {
    bytes_ -= known.mapped().bytes;
    by_age_.erase(known.mapped().age);
  }
}

void FolderIndex::look_at(const std::string& name) {
  forget(name);
  std::error_code gone;
  const auto bytes = static_cast<int64_t>(file_size(folder_ / name, gone));
  if (gone) return;
  entries_[name] = {by_age_.emplace(last_write_time(folder_ / name, gone), name), bytes};
  bytes_ += bytes;
}

void FolderIndex::add(const std::filesystem::path& file) {
  mark_used(file);  // The file system's own clock is too coarse to keep files in order.
  const int64_t before = bytes_;
  look_at(file.filename());
  added_bytes_ += bytes_ - before;
  if (++added_files_ > std::ssize(entries_) / 16 || added_bytes_ > limit_ / 16) read_folder();
}

void FolderIndex::remove(const std::filesystem::path& file) {
  std::error_code ignored;
  std::filesystem::remove(file, ignored);
  forget(file.filename());
}

void FolderIndex::trim(int64_t most_bytes) {
  while (!by_age_.empty() && bytes_ > most_bytes) {
    const auto [known_time, name] = *by_age_.begin();
    std::error_code gone;
    if (last_write_time(folder_ / name, gone) > known_time) {
      look_at(name);
    } else {
      remove(folder_ / name);
    }
  }
}

}  // namespace kvpress::detail
