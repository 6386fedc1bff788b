#include <kvpress/core/hub.hpp>

#include "core/fail.hpp"
#include "core/model_path.hpp"
#include "core/snapshot.hpp"

namespace kvpress {

namespace fs = std::filesystem;

NotDownloaded::NotDownloaded(std::string repository)
    : InputError(fmt::format("{0} is neither a folder nor whole in the Hugging Face cache; `hf download {0}` gets it",
                             repository)),
      repository_(std::move(repository)) {}

NotDownloaded::NotDownloaded(std::string repository, const std::string& missing_file)
    : InputError(
          fmt::format("{0} is not whole in the Hugging Face cache, which lacks its {1}; `hf download {0}` gets it",
                      repository, missing_file)),
      repository_(std::move(repository)) {}

fs::path find_checkpoint(const std::string& folder_or_name) {
  std::error_code error;
  if (fs::is_directory(folder_or_name, error)) return folder_or_name;
  if (fs::exists(folder_or_name, error)) detail::fail("{} is a file; expected a checkpoint's folder", folder_or_name);

  const auto snapshot = detail::Snapshot::find(folder_or_name);
  if (!snapshot) throw NotDownloaded(folder_or_name);
  if (const auto file = snapshot->missing_file()) throw NotDownloaded(folder_or_name, *file);
  return snapshot->folder();
}

fs::path detail::find_model(const std::string& name) {
  std::error_code error;
  if (fs::is_regular_file(name, error)) return name;
  if (name.ends_with(".gguf") && !fs::exists(name, error)) fail("there is no file {}", name);
  return find_checkpoint(name);
}

}  // namespace kvpress
