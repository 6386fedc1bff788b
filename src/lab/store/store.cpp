#include "store/store.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

std::filesystem::path merged_path(std::filesystem::path stem) { return stem += ".jsonl"; }

Json identity_of(const Record& line) { return {variant_of(line.fields), line.fields.value("sample", Json())}; }

}  // namespace

Json variant_of(const Json& line) {
  Json variant = Json::object();
  for (const char* const key : {"spec", "cache_dtype", "earlier_quantizer", "revision"})
    variant[key] = line.value(key, Json());
  return variant;
}

Store::Store(std::filesystem::path stem, Layout layout, const Rank& rank) : stem_(std::move(stem)), rank_(rank) {
  if (layout == Layout::by_rank) {
    read_ranks();
  } else {
    take_turn();
  }
}

bool Store::has_lines(const std::filesystem::path& stem, Layout layout) {
  const auto has_bytes = [](const std::filesystem::path& file) {
    std::error_code error;
    return file_size(file, error) > 0 && !error;
  };
  return (layout == Layout::merged && has_bytes(merged_path(stem))) ||
         std::ranges::any_of(rank_files(stem), [&](const auto& entry) { return has_bytes(entry.second); });
}

void Store::read_ranks() {
  for (const auto& [rank, file] : rank_files(stem_)) {
    if (rank == rank_.rank) {
      std::ranges::move(journal_.emplace(file).take_lines(), std::back_inserter(lines_));
    } else if ((rank < rank_.world_size && lines_.empty()) || rank == rank_.world_size) {
      std::ranges::move(Journal::read(file), std::back_inserter(lines_));
    }
  }
}

void Store::take_turn() {
  const std::filesystem::path folder = stem_.parent_path();
  if (rank_.world_size > 1) {
    const int descriptor = turn_.emplace(folder / "ranks.lock", O_RDWR | O_CREAT).descriptor();
    while (::flock(descriptor, LOCK_EX) != 0) {
      if (errno != EINTR) fail<Error>("ranks share {} by file locks, which its file system lacks", folder.string());
    }
  }
  lines_ = journal_.emplace(merged_path(stem_)).take_lines();
  // A turn may have been cut off before it removed a file, and runs of different world sizes may overlap.
  std::set<Json> known;
  std::ranges::transform(lines_, std::inserter(known, known.end()), identity_of);
  for (const auto& [rank, file] : rank_files(stem_)) {
    try {
      move_in(file, known);
    } catch (const JournalInUse&) {
      if (rank_.world_size == 1) fail("other processes are writing {}", folder.string());
      has_busy_ranks_ = true;
    }
  }
}

void Store::move_in(const std::filesystem::path& file, std::set<Json>& known) {
  Journal other(file);
  std::vector<OrderedJson> added;
  for (Record& line : other.take_lines()) {
    if (known.insert(identity_of(line)).second) added.emplace_back(lines_.emplace_back(std::move(line)).fields);
  }
  journal_->append(added);
  remove(file);
}

void Store::begin() {
  if (turn_ || !journal_) journal_.emplace(rank_path(stem_, rank_.rank));
  turn_.reset();
  journal_->repair();
}

}  // namespace kvpress::detail
