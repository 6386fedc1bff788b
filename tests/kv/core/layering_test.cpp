// The build checks the borders between the three libraries. These are the ones that it cannot see.
#include <map>
#include <regex>
#include <set>

#include "support/errors.hpp"
#include "support/files.hpp"

using namespace kvpress::test;

namespace {

/// From the bottom: a room may use those before it. The built-in presses come after the engine, which knows none.
const std::vector<std::string> rooms{"kv/core",         "kv/ops",       "kv/cache",      "kv/press",       "kv/session",
                                     "runtime/formats", "runtime/text", "runtime/model", "runtime/engine", "kv/auto",
                                     "runtime/prompt",  "lab/grading",  "lab/data",      "lab/report",     "lab/store",
                                     "lab/reasoning",   "lab/sweep"};

/// The place in `rooms` of a folder of headers. The public ones of two rooms go by other names.
size_t level_of(const std::string& folder) {
  const std::string room = folder == "presses" ? "auto" : folder == "pipeline" ? "prompt" : folder;
  const auto found = std::ranges::find_if(rooms, [&](const std::string& path) { return path.ends_with("/" + room); });
  CAPTURE(folder);
  REQUIRE(found != rooms.end());
  return found - rooms.begin();
}

struct Include {
  std::filesystem::path file;
  std::string folder;  ///< The header's, such as "core"
  bool is_private = false;
};

/// Those of kvpress's own headers, in all files under a folder.
std::vector<Include> includes_under(const std::filesystem::path& folder) {
  static const std::regex include(R"(#include (<kvpress/|")(\w+)/)");
  std::vector<Include> found;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
    const std::string text = file.is_regular_file() ? read_bytes(file) : "";
    for (std::sregex_iterator match(text.begin(), text.end(), include), end; match != end; ++match)
      found.push_back({file.path(), match->str(2), match->str(1) == "\""});
  }
  return found;
}

}  // namespace

TEST_CASE("includes point one way, and the engine knows no press") {
  int includes = 0;
  for (const char* const parent : {"src/kv", "src/runtime", "src/lab", "include/kvpress"}) {
    for (const auto& room : std::filesystem::directory_iterator(source_dir() / parent)) {
      if (!room.is_directory()) continue;
      for (const Include& include : includes_under(room)) {
        CAPTURE(include.file, include.folder);
        CHECK(level_of(include.folder) <= level_of(room.path().filename()));
        ++includes;
      }
    }
  }
  CHECK(includes > 500);
}

TEST_CASE("public headers include no private ones") {
  const std::vector<Include> includes = includes_under(source_dir() / "include");
  CHECK(includes.size() > 50);
  for (const Include& include : includes) {
    CAPTURE(include.file, include.folder);
    CHECK_FALSE(include.is_private);
  }
}

TEST_CASE("presses use only the public headers that a plugin would") {
  const std::set<std::string> open{"core", "ops", "press", "presses"};
  const std::vector<Include> includes = includes_under(source_dir() / "presses");
  CHECK(includes.size() > 30);
  for (const Include& include : includes) {
    CAPTURE(include.file, include.folder);
    CHECK((open.contains(include.folder) && !include.is_private));
  }
  for (const Include& include : includes_under(source_dir() / "src/kv/auto")) {
    CAPTURE(include.file, include.folder);
    CHECK((include.is_private ? include.folder == "auto" : open.contains(include.folder)));
  }
}

TEST_CASE("presses name nothing in a detail namespace or folder") {
  const std::regex detail(R"(\bdetail(\s*::|/)|namespace\s+(\w+::)*detail\b)");
  int files = 0;
  for (const char* const folder : {"presses", "src/kv/auto"}) {
    for (const auto& file : std::filesystem::directory_iterator(source_dir() / folder)) {
      CAPTURE(file.path());
      REQUIRE(file.is_regular_file());
      CHECK_FALSE(std::regex_search(read_bytes(file), detail));
      ++files;
    }
  }
  CHECK(files > 45);
}
