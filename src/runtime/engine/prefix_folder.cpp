#include "engine/prefix_folder.hpp"

#include "core/draft.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/hash.hpp"
#include "core/json.hpp"

// The format is described in docs/contributing/formats.md.
namespace kvpress::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view prefix_file_ending = ".prefix-v1.safetensors";
constexpr const char* key_note = "prefix";

}  // namespace

PrefixFolder::PrefixFolder(fs::path folder, int64_t limit, std::shared_ptr<const ModelInfo> model, Notify warn)
    : folder_(std::move(folder)),
      limit_(limit),
      model_(std::move(model)),
      model_identity_(fmt::format("{} {} {}", model_->fingerprint(), c10::toString(model_->dtype),
                                  c10::DeviceTypeName(model_->layers[0].device.type(), /*lower_case=*/true))),
      warn_(warn ? std::move(warn) : [](const std::string& /*message*/) {}),
      index_(folder_, std::string(prefix_file_ending), limit) {
  std::error_code error;
  // The files hold users' tokens.
  if (fs::create_directories(folder_, error)) fs::permissions(folder_, fs::perms::owner_all, error);
  if (error) fail("cannot make the folder {}: {}", folder_.string(), error.message());
  const Draft trial(folder_ / "trial");
  index_.trim(limit_);
}

std::vector<fs::path> PrefixFolder::files_of(const Key& key) const {
  uint64_t name = 0;
  for (const std::string_view text : {std::string_view(model_identity_), key.settings}) {
    for (const unsigned char byte : text) name = mix(name, byte);
  }
  std::vector<fs::path> files;
  for (const ContextSpan& span : key.spans) {
    name = mix(mix(mix(name, span.protect ? 1 : 0), span.opening_tokens), span.tokens.size());
    for (const TokenId token : span.tokens) name = mix(name, token);
    files.push_back(folder_ / fmt::format("{:016x}{}", name, prefix_file_ending));
  }
  return files;
}

std::string PrefixFolder::spell(const Key& key) const {
  OrderedJson spans = OrderedJson::array();
  for (const ContextSpan& span : key.spans)
    spans.push_back({{"protect", span.protect}, {"opening_tokens", span.opening_tokens}, {"tokens", span.tokens}});
  return dump({{"model", model_identity_}, {"settings", key.settings}, {"spans", spans}});
}

void PrefixFolder::write(const fs::path& file, const Key& key, const Session& session) {
  // The file is somewhat larger than the cache. Under a quota there is no telling what can fit, so it soon gives up.
  constexpr int most_tries = 4;
  const int64_t bytes = session.stats().bytes;
  const std::string note = spell(key);
  index_.trim(limit_ - bytes);
  for (int tries = 1;; ++tries) {
    try {
      return session.save(file, {{key_note, note}});
    } catch (const DiskFull&) {
      if (index_.bytes() < bytes) index_.read_folder();  // Another process may have filled it.
      const bool could_fit = static_cast<int64_t>(space(folder_).available) + index_.bytes() >= bytes;
      if (tries == most_tries || index_.bytes() == 0 || !could_fit) throw;
      index_.trim(index_.bytes() - bytes);
    }
  }
}

bool PrefixFolder::save(const Key& key, const Session& session) {
  const fs::path file = files_of(key).back();
  try {
    if (exists(file)) {
      FolderIndex::mark_used(file);
      return true;
    }
    if (session.stats().bytes > limit_) return false;
    write(file, key, session);
    index_.add(file);
    index_.trim(limit_);
    return exists(file);
  } catch (const std::exception& error) {
    warn_(fmt::format("a prefix is dropped, as it cannot be saved: {}", error.what()));
    return false;
  }
}

std::optional<PrefixFolder::Found> PrefixFolder::find(const Key& key, size_t least_spans) const {
  const std::vector<fs::path> files = files_of(key);
  for (size_t spans = files.size(); spans > least_spans; --spans) {
    std::error_code error;
    const auto bytes = static_cast<int64_t>(file_size(files[spans - 1], error));
    if (!error) return Found{files[spans - 1], spans, bytes};
  }
  return std::nullopt;
}

std::optional<Session> PrefixFolder::load(const Found& found, const Key& key, const AnyPress& press) {
  try {
    std::map<std::string, std::string> notes;
    Session session = Session::load(found.file, model_, [&](const std::string& /*spec*/) { return press; }, &notes);
    if (notes[key_note] != spell({key.settings, key.spans.first(found.spans)}))
      fail("{} holds another prefix than its name says", found.file.string());
    FolderIndex::mark_used(found.file);
    ++loads_;
    return session;
  } catch (const InputError& error) {
    std::error_code ignored;
    // It may just have made room for another.
    if (!exists(found.file, ignored)) return std::nullopt;
    warn_(fmt::format("a saved prefix is removed, and will be made again: {}", error.what()));
    index_.remove(found.file);
    return std::nullopt;
  }
}

}  // namespace kvpress::detail
