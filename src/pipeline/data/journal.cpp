#include "pipeline/data/journal.hpp"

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

Journal::Journal(const std::filesystem::path& path) : file_(path, O_RDWR | O_CREAT | O_APPEND) {
  if (!is_regular_file(path)) fail<Error>("cannot write {}: not a regular file", path.string());
  // Some network file systems have no locks, which is no reason to stop.
  if (::flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("another process is writing {}", path.string());
  const std::string bytes = file_.read_all(max_bytes);
  lines_ = parse_whole_lines(bytes, path);
  whole_bytes_ = static_cast<int64_t>(whole_lines_end(bytes));
}

std::vector<Record> Journal::read(const std::filesystem::path& path) {
  return parse_whole_lines(read_bytes(path, max_bytes), path);
}

void Journal::repair() const {
  if (file_.size() != whole_bytes_) file_.truncate(whole_bytes_);
}

void Journal::append(const OrderedJson& line) {
  repair();
  const std::string text = dump(line) + '\n';
  try {
    file_.write(text);
    file_.sync();
  } catch (const Error&) {
    repair();
    throw;
  }
  whole_bytes_ += std::ssize(text);
}

std::string first_difference(const Json& stored, const Json& wanted) {
  if (!stored.is_object()) return "it has no settings";
  Json both = stored;
  both.update(wanted);
  for (const auto& entry : both.items()) {
    const Json was = stored.value(entry.key(), Json());
    const Json is = wanted.value(entry.key(), Json());
    if (was != is) return fmt::format("{} was {}, and is now {}", entry.key(), was.dump(), is.dump());
  }
  return "";
}

}  // namespace kvpress::detail
