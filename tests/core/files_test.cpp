#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::string with_header(const std::string& header, size_t data_bytes) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), 8) + header + std::string(data_bytes, '\0');
}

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

TEST_CASE("safetensors files keep their tensors and metadata") {
  const TemporaryFolder folder;
  const Safetensors written{{{"bytes", at::arange(3, at::kByte)},
                             {"strided", at::randn({3, 5}).to(at::kBFloat16).t()},
                             {"empty", at::zeros({0, 4})},
                             {"scalar", at::scalar_tensor(7, at::kLong)}},
                            {{"note", "é\n"}}};
  write_safetensors(folder / "new/file", written);
  const Safetensors read = read_safetensors(folder / "new/file");
  CHECK(read.metadata == written.metadata);
  for (const auto& [name, tensor] : written.tensors) CHECK(read.tensors.at(name).equal(tensor));

  const std::string whole = read_bytes(folder / "new/file");
  for (size_t size = 0; size < whole.size(); ++size) {
    write_bytes(folder / "cut", whole.substr(0, size));
    CHECK_REFUSED(read_safetensors(folder / "cut"), "cut short");
  }
}

TEST_CASE("unsound safetensors files are refused with the cause") {
  const auto tensor = [](const std::string& type, const std::string& shape, const std::string& offsets) {
    return fmt::format(R"({{"dtype": "{}", "shape": {}, "data_offsets": {}}})", type, shape, offsets);
  };
  const std::string four = tensor("F32", "[1]", "[0, 4]");
  const TemporaryFolder folder;
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {with_header(R"({"a": )" + tensor("F32", "[2]", "[0, 4]") + "}", 4), "do not fit the shape"},
           {with_header(R"({"a": )" + tensor("F32", "[4294967296, 4294967296, 0]", "[0, 0]") + "}", 0), "too large"},
           {with_header(R"({"a": )" + tensor("F32", "[-1]", "[0, 4]") + "}", 4), "whole number"},
           {with_header(R"({"a": )" + tensor("F4", "[1]", "[0, 4]") + "}", 4), "not supported"},
           {with_header(R"({"a": )" + four + R"(, "b": )" + four + "}", 4), "overlap"},
           {with_header(R"({"a": )" + four + "}", 9), "after its last tensor"},
           {with_header(std::string(100'000, '['), 0), "nested deeper"},
           {with_header("[]", 0), "not an object"},
           {"version https://git-lfs.github.com/spec/v1", "Git LFS"},
           {"\x80\x04\x95 a pickle", "pickle"}}) {
    write_bytes(folder / "file", bytes);
    CHECK_REFUSED(read_safetensors(folder / "file"), cause);
  }
}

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
  CHECK(find_checkpoint("owner/tiny") == snapshot);

  const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(snapshot), {});
  for (const std::filesystem::path& file : files) {
    const std::string name = file.filename();
    CAPTURE(name, listed);
    rename(file, cache / "aside");
    // Only a listing tells these from files that the repository never had.
    if (!listed && (name == "generation_config.json" || name == "chat_template.jinja")) {
      CHECK(find_checkpoint("owner/tiny") == snapshot);
    } else {
      CHECK_THROWS_AS(find_checkpoint("owner/tiny"), NotDownloaded);
      CHECK_REFUSED(find_checkpoint("owner/tiny"), name);
    }
    create_symlink(cache / "deleted blob", file);
    CHECK_REFUSED(find_checkpoint("owner/tiny"), name);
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
  SECTION("a press's assets") {
    remove(snapshot / "tokenizer.json");
    write_safetensors(snapshot / "model.safetensors", {{{"q_filters", at::ones({2})}}});
    write_bytes(snapshot / "../../trees/abc.json", "{cut");
  }
  CHECK(find_checkpoint("owner/tiny") == snapshot);
}

TEST_CASE("shifting rotated vectors equals rotating afresh, under YaRN and partial rotary too") {
  for (const Rope& rope : {Rope::standard(16, 1e4), Rope(Rope::standard(12, 1e4).frequencies(), 1.3)}) {
    const at::Tensor vectors = at::randn({2, 9, 16});
    const at::Tensor from = at::arange(9) * 7;
    const at::Tensor to = at::arange(9) + 3;
    CHECK(max_difference(rope.shift(rope.rotate(vectors, from), to - from), rope.rotate(vectors, to)) < 1e-4);
  }
}
