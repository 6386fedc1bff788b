#include "store/journal.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t max_bytes = int64_t{64} << 30;

size_t whole_lines_end(std::string_view bytes) { return bytes.rfind('\n') + 1; }

std::vector<Record> parse_whole_lines(std::string_view bytes, const std::filesystem::path& path) {
  const std::string_view whole = bytes.substr(0, whole_lines_end(bytes));
  const std::string_view rest = bytes.substr(whole.size());
  // After a crash, a file may end in zeros.
  if (!trim(rest).empty() && rest[0] != '{' && rest[0] != '\0')
    fail("{} does not end like a file that kvpress wrote", path.string());
  return trim(whole).empty() ? std::vector<Record>() : parse_records(whole, path.string());
}

}  // namespace

Journal::Journal(const std::filesystem::path& path) : path_(path) {
  open();
  const std::string bytes = file_->read_all(max_bytes);
  lines_ = parse_whole_lines(bytes, path);
  whole_bytes_ = static_cast<int64_t>(whole_lines_end(bytes));
}

void Journal::open() {
  file_ = std::make_unique<File>(path_, O_RDWR | O_CREAT | O_APPEND);
  if (!is_regular_file(path_)) fail<Error>("cannot write {}: not a regular file", path_.string());
  // Some network file systems have no locks, which is no reason to stop.
  if (::flock(file_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail<JournalInUse>("another process is writing {}", path_.string());
}

std::vector<Record> Journal::read(const std::filesystem::path& path) {
  return parse_whole_lines(read_bytes(path, max_bytes), path);
}

void Journal::repair() const {
  if (file_->size() != whole_bytes_) file_->truncate(whole_bytes_);
}

void Journal::append(std::span<const OrderedJson> lines) {
  repair();
  std::string text;
  for (const OrderedJson& line : lines) text += dump(line) + '\n';
  try {
    file_->write(text);
    file_->sync();
  } catch (const Error&) {
    repair();
    throw;
  }
  whole_bytes_ += std::ssize(text);
}

void Journal::replace(std::span<const Record> lines) {
  std::string text;
  for (const Record& line : lines) text += dump(line.fields) + '\n';
  write_atomically(path_, text);
  open();  // The lock was on the file that is gone.
  whole_bytes_ = std::ssize(text);
}

}  // namespace kvpress::detail
