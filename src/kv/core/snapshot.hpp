#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kvpress::detail {

/// What the Hugging Face cache holds of a repository's main commit. An interrupted or filtered download leaves only
/// some of its files there.
class Snapshot {
 public:
  /// Empty if the cache has none. Throws unless `name` has the form "owner/name".
  static std::optional<Snapshot> find(const std::string& name);

  const std::string& commit() const { return commit_; }
  std::filesystem::path folder() const { return repository_ / "snapshots" / commit_; }

  /// A file that kvpress would read, and that the download has surely left out.
  std::optional<std::string> missing_file() const;
  /// Absent files that would change a model's answers, where the cache does not tell whether the repository has them.
  std::vector<std::string> doubtful_files() const;
  /// Records, after a download, that the repository has none of the doubtful files.
  void settle_doubts() const;

 private:
  Snapshot(std::filesystem::path repository, std::string commit);

  bool has(const std::string& file) const;
  bool has_template() const;
  bool is_language_model() const;
  /// Whether the repository has the file, if the cache tells.
  std::optional<bool> is_published(const std::string& file) const;
  std::optional<std::string> missing_weights() const;

  std::filesystem::path repository_;
  std::string commit_;
  std::optional<std::vector<std::string>> listing_;  ///< The repository's files, which newer clients record.
};

}  // namespace kvpress::detail
