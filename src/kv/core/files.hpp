#pragma once

#include <cstdint>
#include <filesystem>
#include <kvpress/core/error.hpp>
#include <memory>
#include <string>
#include <string_view>

namespace kvpress::detail {

/// The disk, or the user's quota on it, has no room.
class DiskFull : public Error {
 public:
  using Error::Error;
};

/// Throws for what errno says.
[[noreturn]] void fail_to_write(const std::filesystem::path& file);

/// An open file, closed with this object. Errors name the path and the system's reason.
class File {
 public:
  /// `flags` are open(2)'s. Missing folders are created if the file may be.
  File(std::filesystem::path path, int flags);
  struct Open {
    int descriptor;
  };
  /// Takes over a file that is open already. `path` is for errors.
  File(std::filesystem::path path, Open file) : path_(std::move(path)), descriptor_(file.descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t size() const;
  std::string read_all(int64_t max_bytes) const;
  /// Its first `size` bytes, which are not 0. Writing to them changes only this process's copy.
  std::shared_ptr<char> map(size_t size) const;
  void write(std::string_view bytes) const;
  void truncate(int64_t size) const;
  void sync() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

std::string read_bytes(const std::filesystem::path& file, int64_t max_bytes);

/// Throws if `bytes` are what a clone without Git LFS holds in place of a large file.
void refuse_git_lfs_pointer(std::string_view bytes, const std::string& name);

/// Afterwards `file` is either whole and new, or as it was. A file that it replaces keeps its mode.
void write_atomically(const std::filesystem::path& file, std::string_view bytes);

}  // namespace kvpress::detail
