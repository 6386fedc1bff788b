#pragma once

#include <filesystem>
#include <kvpress/core/error.hpp>
#include <string>

namespace kvpress {

/// A well-formed hub name that the local cache lacks, or holds only in part. `hf download` mends it.
class NotDownloaded : public InputError {
 public:
  explicit NotDownloaded(std::string repository);
  const std::string& repository() const { return repository_; }

 private:
  std::string repository_;
};

/// The folder itself if there is one of this name, else the main snapshot of "owner/name" in the Hugging Face cache
/// (HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME or ~/.cache). Never touches the network.
std::filesystem::path find_checkpoint(const std::string& folder_or_name);

}  // namespace kvpress
