#include <kvpress/core/safetensors.hpp>
#include <kvpress/press/assets.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Sets the variables that locate the hub cache, with the others unset, and puts them all back afterwards.
class HubVariables {
 public:
  explicit HubVariables(const std::map<std::string, std::string>& values) {
    for (const char* const name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME", "BASE"}) {
      const char* const value = std::getenv(name);
      before_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
    for (const auto& [name, value] : values) setenv(name.c_str(), value.c_str(), 1);
  }
  ~HubVariables() {
    for (const auto& [name, value] : before_) {
      unsetenv(name.c_str());
      if (value) setenv(name.c_str(), value->c_str(), 1);
    }
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

/// Puts a tiny model into `cache` as owner/tiny, and returns its snapshot.
std::filesystem::path cached_model(const std::filesystem::path& cache, const std::string& family) {
  const std::filesystem::path repository = cache / "models--owner--tiny";
  write_bytes(repository / "refs/main", "abc\n");
  create_directories(repository / "snapshots");
  copy_model(family, repository / "snapshots/abc");
  return repository / "snapshots/abc";
}

/// Records that the repository has the snapshot's present files and `more`, as `hf download` does.
void write_listing(const std::filesystem::path& snapshot, const std::vector<std::string>& more = {}) {
  json files;
  for (const auto& entry : std::filesystem::directory_iterator(snapshot))
    files[entry.path().filename().string()] = json::object();
  for (const std::string& name : more) files[name] = json::object();
  write_bytes(snapshot / "../../trees/abc.json", json{{"format_version", 1}, {"files", files}}.dump());
}

}  // namespace

TEST_CASE("the hub cache is where huggingface_hub puts it") {
  using Variables = std::map<std::string, std::string>;
  auto [variables, place] = GENERATE(table<Variables, std::string>(
      {{Variables(), ".cache/huggingface/hub"},
       {{{"XDG_CACHE_HOME", "~/x"}}, "x/huggingface/hub"},
       {{{"XDG_CACHE_HOME", "~/x"}, {"HF_HOME", "$BASE/h"}}, "h/hub"},
       {{{"HF_HOME", "~"}}, "hub"},
       {{{"HF_HOME", "~/h"}, {"HUGGINGFACE_HUB_CACHE", "${BASE}/old"}}, "old"},
       {{{"HUGGINGFACE_HUB_CACHE", "~/old"}, {"HF_HUB_CACHE", "~/$KVPRESS_UNSET/${x/$"}}, "$KVPRESS_UNSET/${x/$"}}));
  const TemporaryFolder home;
  variables["HOME"] = variables["BASE"] = home.path();
  const HubVariables set(variables);
  CHECK_THROWS_AS(find_checkpoint("owner/tiny"), NotDownloaded);
  const std::filesystem::path snapshot = cached_model(home / place, "llama");
  CHECK(find_checkpoint("owner/tiny") == snapshot);
  for (const char* const name : {"", "tiny", "a/b/c", "../tiny", "--flag/x"})
    CHECK_REFUSED(find_checkpoint(name), "owner/name");
}

TEST_CASE("a snapshot is whole only with every file that would be read") {
  const TemporaryFolder cache;
  const HubVariables set(std::map<std::string, std::string>{{"HF_HUB_CACHE", cache.path()}});
  const std::filesystem::path snapshot = cached_model(cache.path(), GENERATE("llama", "gemma3_text"));
  const bool listed = GENERATE(false, true);
  if (listed) write_listing(snapshot, {"README.md", "vocab.json", "chat_template.json", "onnx/config.json"});
  CHECK_NOTHROW(Model::load("owner/tiny"));

  const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(snapshot), {});
  for (const std::filesystem::path& file : files) {
    const std::string name = file.filename();
    CAPTURE(name, listed);
    rename(file, cache / "aside");
    // Only a listing tells these from files that the repository never had.
    if (!listed && (name == "generation_config.json" || name == "chat_template.jinja")) {
      CHECK_NOTHROW(Model::load("owner/tiny"));
    } else {
      CHECK_THROWS_AS(Model::load("owner/tiny"), NotDownloaded);
      CHECK_REFUSED(Model::load("owner/tiny"), name);
    }
    create_symlink(cache / "deleted blob", file);
    CHECK_REFUSED(Model::load("owner/tiny"), name);
    rename(cache / "aside", file);
  }
}

TEST_CASE("a snapshot is whole without the files that its repository lacks") {
  const TemporaryFolder cache;
  const HubVariables set(std::map<std::string, std::string>{{"HF_HUB_CACHE", cache.path()}});
  const std::filesystem::path snapshot = cached_model(cache.path(), "gemma3_text");
  for (const char* const name : {"chat_template.jinja", "generation_config.json", "tokenizer_config.json"})
    remove(snapshot / name);
  SECTION("by the listing") { write_listing(snapshot); }
  SECTION("by transformers' mark") { write_bytes(snapshot / "../../.no_exist/abc/tokenizer_config.json", ""); }
  CHECK_NOTHROW(Model::load("owner/tiny"));
}

TEST_CASE("a press's assets need only their own file, and a damaged listing is ignored") {
  const TemporaryFolder cache;
  const HubVariables set(std::map<std::string, std::string>{{"HF_HUB_CACHE", cache.path()}});
  const std::filesystem::path snapshot = cached_model(cache.path(), "llama");
  remove(snapshot / "tokenizer.json");
  CHECK_THROWS_AS(Assets("owner/tiny", "filters.safetensors"), NotDownloaded);
  write_safetensors(snapshot / "filters.safetensors", {{{"q_filters", at::ones({2})}}});
  write_listing(snapshot, {"adapter_config.json"});
  CHECK_REFUSED(Assets("owner/tiny", "filters.safetensors"), "lacks its adapter_config.json");
  write_bytes(snapshot / "../../trees/abc.json", "{cut");
  CHECK(Assets("owner/tiny", "filters.safetensors").contains("q_filters"));
}
