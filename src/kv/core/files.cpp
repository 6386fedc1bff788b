#include "core/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <vector>

#include "core/draft.hpp"
#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

std::string last_reason() { return std::generic_category().message(errno); }

}  // namespace

void fail_to_write(const std::filesystem::path& file) {
  if (errno == ENOSPC || errno == EDQUOT) fail<DiskFull>("cannot write {}: {}", file.string(), last_reason());
  fail<Error>("cannot write {}: {}", file.string(), last_reason());
}

File::File(std::filesystem::path path, int flags) : path_(std::move(path)) {
  const bool creating = (flags & O_CREAT) != 0;
  std::error_code reported_by_open;
  if (creating && path_.has_parent_path()) create_directories(path_.parent_path(), reported_by_open);
  if (is_directory(path_, reported_by_open)) fail("{} is a folder, not a file", path_.string());
  descriptor_ = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail("cannot {} {}: {}", creating ? "write" : "read", path_.string(), last_reason());
}

File::~File() { ::close(descriptor_); }

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail<Error>("cannot read {}: {}", path_.string(), last_reason());
  return status.st_size;
}

std::string File::read_all(int64_t max_bytes) const {
  const auto check = [&](int64_t bytes) {
    if (bytes > max_bytes) fail("{} is larger than the limit of {} MiB", path_.string(), max_bytes >> 20);
  };
  check(size());
  std::string bytes;
  std::vector<char> block(1 << 16);
  for (ssize_t count = 0; (count = ::read(descriptor_, block.data(), block.size())) != 0;) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read {}: {}", path_.string(), last_reason());
    bytes.append(block.data(), count);
    check(std::ssize(bytes));
  }
  return bytes;
}

std::shared_ptr<char> File::map(size_t size) const {
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  if (start == MAP_FAILED) fail<Error>("cannot map {}: {}", path_.string(), std::generic_category().message(errno));
  return {static_cast<char*>(start), [size](char* mapping) { ::munmap(mapping, size); }};
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_write(path_);
    bytes.remove_prefix(count);
  }
}

void File::truncate(int64_t size) const {
  if (::ftruncate(descriptor_, size) != 0) fail_to_write(path_);
}

void File::sync() const {
  if (::fsync(descriptor_) != 0) fail_to_write(path_);
}

std::string read_bytes(const std::filesystem::path& file, int64_t max_bytes) {
  return File(file, O_RDONLY).read_all(max_bytes);
}

void refuse_git_lfs_pointer(std::string_view bytes, const std::string& name) {
  if (bytes.starts_with("version https://git-lfs")) fail("{} is a Git LFS pointer; `git lfs pull` gets the file", name);
}

void write_atomically(const std::filesystem::path& file, std::string_view bytes) {
  const Draft draft(file);
  draft.write(bytes);
  draft.publish();
}

}  // namespace kvpress::detail
