#pragma once

#include <filesystem>
#include <kvpress/core/error.hpp>
#include <string>

namespace kvpress {

/// A well-formed hub name that the local cache lacks, or holds only in part. `hf download` mends it.
class NotDownloaded : public InputError {
 public:
  explicit NotDownloaded(std::string repository);
  NotDownloaded(std::string repository, std::string missing_file);
  const std::string& repository() const { return repository_; }
  /// Empty if the cache has nothing of the repository.
  const std::string& missing_file() const { return missing_file_; }

 private:
  std::string repository_;
  std::string missing_file_;
};

/// The folder itself if there is one of this name, else the main snapshot of "owner/name" in the Hugging Face cache,
/// which is found as huggingface_hub finds it. Never touches the network.
std::filesystem::path find_checkpoint(const std::string& folder_or_name);

}  // namespace kvpress
