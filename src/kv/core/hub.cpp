#include <kvpress/core/hub.hpp>

#include "core/fail.hpp"
#include "core/snapshot.hpp"

namespace kvpress {

NotDownloaded::NotDownloaded(std::string repository)
    : InputError(fmt::format("{0} is neither a folder nor whole in the Hugging Face cache; `hf download {0}` gets it",
                             repository)),
      repository_(std::move(repository)) {}

NotDownloaded::NotDownloaded(std::string repository, std::string missing_file)
    : InputError(
          fmt::format("{0} is not whole in the Hugging Face cache, which lacks its {1}; `hf download {0}` gets it",
                      repository, missing_file)),
      repository_(std::move(repository)),
      missing_file_(std::move(missing_file)) {}

std::filesystem::path find_checkpoint(const std::string& folder_or_name) {
  return detail::Snapshot(folder_or_name).folder();
}

}  // namespace kvpress
