#include "core/draft.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view draft_ending = ".partial";
constexpr size_t draft_digits = 8;

fs::path folder_of(const fs::path& file) { return file.has_parent_path() ? file.parent_path() : "."; }

bool is_draft_of(std::string_view name, const std::string& target) {
  const size_t digits = target.size() + 1;
  return name.starts_with(target + ".") &&
         name.find_first_not_of("0123456789abcdef", digits) == digits + draft_digits &&
         name.substr(digits + draft_digits) == draft_ending;
}

/// A draft's writer locks it for as long as it lives.
void remove_abandoned_drafts(const fs::path& target) {
  std::error_code ignored;
  for (fs::directory_iterator entry(folder_of(target), ignored); entry != fs::directory_iterator();
       entry.increment(ignored)) {
    if (!is_draft_of(entry->path().filename().native(), target.filename())) continue;
    const int descriptor = ::open(entry->path().c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) continue;
    if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0) fs::remove(entry->path(), ignored);
    ::close(descriptor);
  }
}

/// If the group cannot be kept, the new one must not get its rights.
void pass_on_mode(const struct stat& replaced, int descriptor) {
  const bool keeps_group = ::fchown(descriptor, replaced.st_uid, replaced.st_gid) == 0 ||
                           ::fchown(descriptor, static_cast<uid_t>(-1), replaced.st_gid) == 0;
  ::fchmod(descriptor, replaced.st_mode & (keeps_group ? 0777 : 0707));
}

}  // namespace

Draft::Draft(fs::path target, bool is_private)
    : target_(std::move(target)),
      name_(fmt::format("{}.{:0{}x}{}", target_.string(), std::random_device()(), draft_digits, draft_ending)) {
  std::error_code error;
  struct stat replaced{};
  const bool replaces = ::stat(target_.c_str(), &replaced) == 0;
  if (!target_.has_filename() || (replaces && !S_ISREG(replaced.st_mode)))
    fail("cannot write {}: not a regular file", target_.string());
  create_directories(folder_of(target_), error);
  if (!exists(name_, error) && error) fail("cannot write {}: {}", target_.string(), error.message());

  const mode_t mode = is_private || replaces ? 0600 : 0666;
  // Only through /proc can a file without a name be given one.
  int descriptor = -1;
  if (fs::exists("/proc/self/fd", error))
    descriptor = ::open(folder_of(target_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  unnamed_ = descriptor >= 0;
  // It reads the whole folder, which may be large. An unnamed draft is left behind only in the instant of renaming.
  if (!unnamed_ || replaces) remove_abandoned_drafts(target_);
  if (!unnamed_) descriptor = ::open(name_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0 && (errno == ENOSPC || errno == EDQUOT)) fail_to_write(target_);
  if (descriptor < 0) fail("cannot write {}: {}", target_.string(), std::generic_category().message(errno));
  file_.emplace(target_, File::Open{descriptor});
  if (replaces) pass_on_mode(replaced, descriptor);
  ::flock(descriptor, LOCK_EX | LOCK_NB);  // Without locks, nobody takes it for abandoned either.
}

Draft::~Draft() { ::unlink(name_.c_str()); }

void Draft::publish() const {
  file_->sync();
  const std::string own = fmt::format("/proc/self/fd/{}", file_->descriptor());
  const bool named = !unnamed_ || ::linkat(AT_FDCWD, own.c_str(), AT_FDCWD, name_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  if (!named || ::rename(name_.c_str(), target_.c_str()) != 0) fail_to_write(target_);
}

}  // namespace kvpress::detail
