#include "sweep/sweep_journal.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <set>

#include "core/fail.hpp"
#include "reasoning/meta.hpp"

namespace kvpress::detail {
namespace {

std::vector<std::filesystem::path> rank_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  std::error_code no_folder;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder, no_folder)) {
    const auto [name, rank] = split_rank_path(file.filename());
    if (rank && name == "samples") files.push_back(file);
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

SweepJournal::SweepJournal(const std::filesystem::path& folder, bool is_one_of_several) : folder_(folder) {
  if (is_one_of_several) {
    const int descriptor = turn_.emplace(folder / "ranks.lock", O_RDWR | O_CREAT).descriptor();
    while (::flock(descriptor, LOCK_EX) != 0) {
      if (errno != EINTR) fail<Error>("ranks share {} by file locks, which its file system lacks", folder.string());
    }
  }
  lines_ = journal_.emplace(folder / "samples.jsonl").lines();
  take_in_free_ranks();
  if (has_busy_ranks_ && !is_one_of_several) fail("other processes are writing {}", folder.string());
}

bool SweepJournal::has_lines(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files = rank_files(folder);
  files.push_back(folder / "samples.jsonl");
  return std::ranges::any_of(files, [](const std::filesystem::path& file) {
    std::error_code error;
    return file_size(file, error) > 0 && !error;
  });
}

void SweepJournal::take_in_free_ranks() {
  const std::vector<std::filesystem::path> files = rank_files(folder_);
  if (files.empty()) return;
  // A turn may have been cut off before it removed a file, and runs of different world sizes may overlap.
  const auto key_of = [](const Record& line) {
    const Json& fields = line.fields;
    return dump({fields.value("spec", Json()), fields.value("cache_dtype", Json()), fields.value("sample", Json())});
  };
  std::set<std::string> known;
  std::ranges::transform(lines_, std::inserter(known, known.end()), key_of);
  for (const std::filesystem::path& file : files) {
    try {
      const Journal rank(file);
      std::vector<OrderedJson> added;
      for (const Record& line : rank.lines()) {
        if (!known.insert(key_of(line)).second) continue;
        added.emplace_back(line.fields);
        lines_.push_back(line);
      }
      journal_->append_all(added);
      remove(file);
    } catch (const JournalInUse&) {
      has_busy_ranks_ = true;
    }
  }
}

void SweepJournal::go_on_as(int64_t rank) {
  journal_.emplace(rank_path(folder_ / "samples", rank));
  turn_.reset();
}

}  // namespace kvpress::detail
