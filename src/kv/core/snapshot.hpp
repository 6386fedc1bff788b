#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace kvpress::detail {

/// A checkpoint's folder: the user's own, or a repository's main commit in the Hugging Face cache. An interrupted or
/// filtered download leaves only some files there, so readers say which they need. The cache is never written.
class Snapshot {
 public:
  /// Throws NotDownloaded for a hub name that the cache lacks.
  explicit Snapshot(const std::string& folder_or_name);

  const std::filesystem::path& folder() const { return folder_; }
  bool is_from_hub() const { return !name_.empty(); }
  bool has(const std::string& file) const;
  /// Whether the repository has the file, if Hugging Face's own tools have recorded that.
  std::optional<bool> is_published(const std::string& file) const;

  /// The file's path. Throws NotDownloaded if the cache lacks it; in the user's own folder, that is left to its reader.
  std::filesystem::path require(const std::string& file) const;
  /// For a file that not every repository has.
  void require_if_published(const std::string& file) const;

 private:
  std::filesystem::path folder_;
  std::string name_;  ///< "owner/name", or empty for the user's own folder.
};

}  // namespace kvpress::detail
