#include "core/snapshot.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <kvpress/core/hub.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/json.hpp"

namespace kvpress::detail {
namespace {

namespace fs = std::filesystem;

std::string variable_or(const std::string& name, std::string_view fallback) {
  const char* const value = std::getenv(name.c_str());
  return std::string(value != nullptr ? value : fallback);
}

/// Replaces a leading ~ or ~user, as Python's os.path.expanduser does.
std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  if (const char* const home = std::getenv("HOME"); home != nullptr && user.empty()) return home + path.substr(end);
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> strings(1 << 16);
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  }
  return found != nullptr ? found->pw_dir + path.substr(end) : path;
}

/// Replaces $NAME and ${NAME} where NAME is set, as Python's os.path.expandvars does.
std::string expand_variables(std::string_view path) {
  std::string result;
  for (size_t dollar = 0; (dollar = path.find('$')) != path.npos;) {
    result += path.substr(0, dollar);
    path.remove_prefix(dollar);
    const bool braced = path.starts_with("${") && path.find('}') != path.npos;
    const auto ends_name = [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; };
    const size_t size =
        braced ? path.find('}') + 1 : std::find_if(path.begin() + 1, path.end(), ends_name) - path.begin();
    const std::string name(braced ? path.substr(2, size - 3) : path.substr(1, size - 1));
    result += variable_or(name, path.substr(0, size));
    path.remove_prefix(size);
  }
  return result.append(path);
}

/// The rule of huggingface_hub, which decides where `hf download` writes. To it, an empty variable is set.
fs::path cache_folder() {
  const auto expand = [](const std::string& path) { return expand_variables(expand_home(path)); };
  const fs::path caches = variable_or("XDG_CACHE_HOME", expand_home("~/.cache"));
  const fs::path home = expand(variable_or("HF_HOME", (caches / "huggingface").string()));
  return expand(variable_or("HF_HUB_CACHE", variable_or("HUGGINGFACE_HUB_CACHE", (home / "hub").string())));
}

bool is_name_part(std::string_view part) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !part.empty() && part.size() <= 96 && part[0] != '.' && part[0] != '-' && std::ranges::all_of(part, allowed);
}

/// Empty if the cache has no main commit of this repository.
std::optional<fs::path> main_snapshot(const std::string& name) {
  const size_t slash = name.find('/');
  const std::string owner = name.substr(0, slash);
  const std::string model = slash == std::string::npos ? "" : name.substr(slash + 1);
  if (!is_name_part(owner) || !is_name_part(model)) {
    fail("'{}' is neither a folder nor a hub name of the form owner/name", name);
  }
  const fs::path repository = cache_folder() / fmt::format("models--{}--{}", owner, model);
  std::error_code error;
  if (!exists(repository / "refs/main", error)) return std::nullopt;
  std::string commit = read_bytes(repository / "refs/main", 1 << 20);
  std::erase_if(commit, [](unsigned char c) { return std::isalnum(c) == 0; });
  if (!is_directory(repository / "snapshots" / commit, error)) return std::nullopt;
  return repository / "snapshots" / commit;
}

}  // namespace

Snapshot::Snapshot(const std::string& folder_or_name) : folder_(folder_or_name) {
  std::error_code error;
  if (is_directory(folder_, error)) return;
  if (exists(folder_, error)) fail("{} is a file; expected a checkpoint's folder", folder_or_name);
  const std::optional<fs::path> cached = main_snapshot(folder_or_name);
  if (!cached) throw NotDownloaded(folder_or_name);
  folder_ = *cached;
  name_ = folder_or_name;
}

bool Snapshot::has(const std::string& file) const {
  std::error_code error;
  return exists(folder_ / file, error);
}

std::optional<bool> Snapshot::is_published(const std::string& file) const {
  if (!is_from_hub()) return std::nullopt;
  std::error_code error;
  if (is_symlink(folder_ / file, error)) return true;  // Even if its blob is gone.
  const fs::path repository = folder_.parent_path().parent_path();
  const std::string commit = folder_.filename();
  try {
    const fs::path listing = repository / "trees" / (commit + ".json");
    const Json document = read_json(listing);
    const Field fields(document, listing);
    fields["format_version"].integer(1, 1);
    return fields["files"].json().contains(file);
  } catch (const InputError&) {
    // Older clients write no listing. Like huggingface_hub, this also does without a damaged one.
    return exists(repository / ".no_exist" / commit / file, error) ? std::optional(false) : std::nullopt;
  }
}

fs::path Snapshot::require(const std::string& file) const {
  if (is_from_hub() && !has(file)) throw NotDownloaded(name_, file);
  return folder_ / file;
}

void Snapshot::require_if_published(const std::string& file) const {
  if (!has(file) && is_published(file).value_or(false)) require(file);
}

}  // namespace kvpress::detail
