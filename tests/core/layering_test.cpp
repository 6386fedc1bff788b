#include <map>
#include <regex>
#include <set>

#include "support/errors.hpp"
#include "support/files.hpp"

using namespace kvpress::test;

namespace {

/// Each room, with those right below it. It may use them, and all that they may use.
const std::map<std::string, std::vector<std::string>> rooms_below{{"core", {}},
                                                                  {"text", {"core"}},
                                                                  {"ops", {"core"}},
                                                                  {"cache", {"ops"}},
                                                                  {"press", {"cache"}},
                                                                  {"presses", {"press"}},
                                                                  {"session", {"press"}},
                                                                  {"model", {"session"}},
                                                                  {"engine", {"model", "text"}},
                                                                  {"pipeline", {"engine"}},
                                                                  {"host", {"ops", "text"}},
                                                                  {"grading", {"text"}},
                                                                  {"data", {"grading"}},
                                                                  {"pages", {"grading"}},
                                                                  {"runs", {"pipeline", "data"}},
                                                                  {"eval", {"reasoning"}},
                                                                  {"reasoning", {"runs", "pages"}},
                                                                  {"server", {"runs", "presses"}},
                                                                  {"cli", {"eval", "reasoning", "server", "host"}}};

bool may_use(const std::string& room, const std::string& other) {
  return room == other ||
         std::ranges::any_of(rooms_below.at(room), [&](const std::string& below) { return may_use(below, other); });
}

struct Include {
  std::filesystem::path file;
  std::string room;    ///< The header's
  std::string header;  ///< Such as "core/fail.hpp"
  bool is_private = false;
};

/// Those of kvpress's own headers, in all files under a folder that need not exist.
std::vector<Include> includes_under(const std::filesystem::path& folder) {
  static const std::regex include(R"(#include (<kvpress/|")((\w+)/[^">]+))");
  std::vector<Include> found;
  if (!exists(folder)) return found;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
    const std::string text = file.is_regular_file() ? read_bytes(file) : "";
    for (std::sregex_iterator match(text.begin(), text.end(), include), end; match != end; ++match)
      found.push_back({file.path(), match->str(3), match->str(2), match->str(1) == "\""});
  }
  return found;
}

}  // namespace

TEST_CASE("every folder of the library is a known room") {
  for (const char* const parent : {"src", "include/kvpress"}) {
    for (const auto& entry : std::filesystem::directory_iterator(source_dir() / parent)) {
      CAPTURE(entry.path());
      CHECK((!entry.is_directory() || rooms_below.contains(entry.path().filename())));
    }
  }
}

TEST_CASE("includes point one way, and the engine knows no press") {
  int includes = 0;
  for (const auto& [room, below] : rooms_below) {
    for (const Include& include : includes_under(source_dir() / "src" / room)) {
      CAPTURE(include.file, include.header);
      // To reopen a saved cache, a pipeline asks the registry for its press.
      CHECK((may_use(room, include.room) || (room == "pipeline" && include.header == "presses/builtin.hpp")));
      ++includes;
    }
    for (const Include& include : includes_under(source_dir() / "include/kvpress" / room)) {
      CAPTURE(include.file, include.header);
      CHECK(may_use(room, include.room));
      CHECK_FALSE(include.is_private);
    }
  }
  CHECK(includes > 200);
}

TEST_CASE("presses use only the public headers that a plugin would") {
  const std::set<std::string> open{"core", "ops", "press", "presses"};
  const std::vector<Include> includes = includes_under(source_dir() / "presses");
  CHECK(includes.size() > 30);
  for (const Include& include : includes) {
    CAPTURE(include.file, include.header);
    CHECK((open.contains(include.room) && !include.is_private));
  }
}

TEST_CASE("the program enters each room by one private header") {
  const std::set<std::string> utilities{"core/fail.hpp", "core/json.hpp", "core/stopwatch.hpp", "core/suggest.hpp"};
  const std::set<std::string> doors{"data/records.hpp",        "eval/eval.hpp",
                                    "host/host.hpp",           "ops/type_names.hpp",
                                    "pages/table.hpp",         "pipeline/prompt_encoder.hpp",
                                    "reasoning/reasoning.hpp", "runs/runs.hpp",
                                    "server/server.hpp",       "text/text.hpp"};
  for (const Include& include : includes_under(source_dir() / "src/cli")) {
    if (!include.is_private || include.room == "cli") continue;
    CAPTURE(include.file, include.header);
    CHECK((doors.contains(include.header) || utilities.contains(include.header)));
  }
}
