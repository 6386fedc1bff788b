#include <algorithm>
#include <cstdlib>
#include <kvpress/core/hub.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/json.hpp"

namespace kvpress {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path expand_home(const std::string& path) {
  return path.starts_with("~/") ? variable("HOME") + path.substr(1) : path;
}

fs::path cache_folder() {
  if (const auto path = variable("HF_HUB_CACHE"); !path.empty()) return expand_home(path);
  if (const auto path = variable("HF_HOME"); !path.empty()) return expand_home(path) / "hub";
  if (const auto path = variable("XDG_CACHE_HOME"); !path.empty()) return expand_home(path) / "huggingface/hub";
  return expand_home("~/.cache/huggingface/hub");
}

bool is_name_part(std::string_view part) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !part.empty() && part.size() <= 96 && part[0] != '.' && part[0] != '-' && std::ranges::all_of(part, allowed);
}

/// An interrupted download leaves a snapshot with only some of its files.
bool has_all_weights(const fs::path& snapshot) {
  const fs::path index = snapshot / "model.safetensors.index.json";
  if (!exists(index)) {
    return std::ranges::any_of(fs::directory_iterator(snapshot), [](const fs::directory_entry& entry) {
      return entry.path().extension() == ".safetensors" && entry.exists();
    });
  }
  const detail::Json document = detail::read_json(index);
  return std::ranges::all_of(detail::Field(document, index)["weight_map"].json(), [&](const detail::Json& shard) {
    return shard.is_string() && exists(snapshot / shard.get<std::string>());
  });
}

}  // namespace

NotDownloaded::NotDownloaded(std::string repository)
    : InputError(fmt::format("{0} is neither a folder nor whole in the Hugging Face cache; `hf download {0}` gets it",
                             repository)),
      repository_(std::move(repository)) {}

fs::path find_checkpoint(const std::string& folder_or_name) {
  std::error_code error;
  if (fs::is_directory(folder_or_name, error)) return folder_or_name;
  if (fs::exists(folder_or_name, error)) detail::fail("{} is a file; expected a checkpoint's folder", folder_or_name);

  const size_t slash = folder_or_name.find('/');
  const std::string owner = folder_or_name.substr(0, slash);
  const std::string name = slash == std::string::npos ? "" : folder_or_name.substr(slash + 1);
  if (!is_name_part(owner) || !is_name_part(name)) {
    detail::fail("'{}' is neither a folder nor a hub name of the form owner/name", folder_or_name);
  }
  const fs::path repository = cache_folder() / fmt::format("models--{}--{}", owner, name);
  if (!exists(repository / "refs/main", error)) throw NotDownloaded(folder_or_name);
  std::string commit = detail::read_bytes(repository / "refs/main", 1 << 20);
  std::erase_if(commit, [](unsigned char c) { return std::isalnum(c) == 0; });
  fs::path snapshot = repository / "snapshots" / commit;
  if (!is_directory(snapshot, error) || !has_all_weights(snapshot)) throw NotDownloaded(folder_or_name);
  return snapshot;
}

}  // namespace kvpress
