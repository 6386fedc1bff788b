#include "core/snapshot.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <kvpress/core/safetensors.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/json.hpp"
#include "formats/special_tokens.hpp"

namespace kvpress::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* weights_file = "model.safetensors";
constexpr const char* index_file = "model.safetensors.index.json";
/// Folders with an empty file for each one that a commit lacks. Ours is apart, so that it cannot mislead other tools.
constexpr const char* hub_absences = ".no_exist";
constexpr const char* own_absences = ".kvpress_no_exist";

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

/// Like huggingface_hub, this does without a listing that is damaged or of another version.
std::optional<std::vector<std::string>> read_listing(const fs::path& file) {
  try {
    const Json document = read_json(file);
    const Field listing(document, file);
    listing["format_version"].integer(1, 1);
    std::vector<std::string> names;
    for (const auto& entry : listing["files"].json().items()) names.push_back(entry.key());
    return names;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

Snapshot::Snapshot(fs::path repository, std::string commit)
    : repository_(std::move(repository)),
      commit_(std::move(commit)),
      listing_(read_listing(repository_ / "trees" / (commit_ + ".json"))) {}

std::optional<Snapshot> Snapshot::find(const std::string& name) {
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
  return Snapshot(repository, commit);
}

bool Snapshot::has(const std::string& file) const {
  std::error_code error;
  return exists(folder() / file, error);
}

bool Snapshot::has_template() const {
  if (has("chat_template.jinja") || has("chat_template.json")) return true;
  return has("tokenizer_config.json") &&
         !read_json(folder() / "tokenizer_config.json").value("chat_template", Json()).is_null();
}

/// As against a press's assets, which come without a tokenizer.
bool Snapshot::is_language_model() const {
  if (!has(weights_file)) return has(index_file);
  return std::ranges::any_of(read_safetensors(folder() / weights_file).tensors,
                             [](const auto& entry) { return entry.first.ends_with("embed_tokens.weight"); });
}

std::optional<bool> Snapshot::is_published(const std::string& file) const {
  std::error_code error;
  if (is_symlink(folder() / file, error)) return true;  // Even if its blob is gone.
  if (listing_) return std::ranges::count(*listing_, file) > 0;
  for (const char* const absences : {hub_absences, own_absences}) {
    if (exists(repository_ / absences / commit_ / file, error)) return false;
  }
  return std::nullopt;
}

std::optional<std::string> Snapshot::missing_weights() const {
  if (has(weights_file)) return std::nullopt;
  if (has(index_file)) {
    const Json document = read_json(folder() / index_file);
    for (const Json& shard : Field(document, folder() / index_file)["weight_map"].json()) {
      if (shard.is_string() && !has(shard.get<std::string>())) return shard.get<std::string>();
    }
    return std::nullopt;
  }
  for (const char* const file : {weights_file, index_file}) {
    if (is_published(file).value_or(false)) return file;
  }
  bool has_assets = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder())) {
    if (entry.path().extension() != ".safetensors" || !entry.exists()) continue;
    if (entry.path().filename().string().starts_with("model-0")) return index_file;
    has_assets = true;
  }
  if (has_assets) return std::nullopt;
  return weights_file;
}

std::optional<std::string> Snapshot::missing_file() const {
  if (auto file = missing_weights()) return file;
  for (const char* const file : {"config.json", "tokenizer.json", "tokenizer_config.json"}) {
    if (has(file)) continue;
    const std::optional<bool> published = is_published(file);
    if (published ? *published : is_language_model()) return file;
  }
  std::vector<std::string> optional_files{"generation_config.json", "special_tokens_map.json", "adapter_config.json",
                                          "chat_template.jinja"};
  if (!read_optional(folder() / "tokenizer_config.json").contains("added_tokens_decoder"))
    optional_files.emplace_back("added_tokens.json");
  if (!has_template()) optional_files.emplace_back("chat_template.json");
  for (const std::string& file : optional_files) {
    if (!has(file) && is_published(file).value_or(false)) return file;
  }
  return std::nullopt;
}

std::vector<std::string> Snapshot::doubtful_files() const {
  std::vector<std::string> files{"generation_config.json"};
  if (!has_template()) files.insert(files.end(), {"chat_template.jinja", "chat_template.json"});
  std::erase_if(files, [&](const std::string& file) { return has(file) || is_published(file).has_value(); });
  return files;
}

void Snapshot::settle_doubts() const {
  if (missing_file()) return;
  const fs::path absences = repository_ / own_absences / commit_;
  for (const std::string& file : doubtful_files()) {
    std::error_code ignored;  // Where the cache cannot be written, the doubts remain.
    create_directories(absences, ignored);
    const std::ofstream mark(absences / file);
  }
}

}  // namespace kvpress::detail
