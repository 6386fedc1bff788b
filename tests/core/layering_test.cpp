#include <map>
#include <regex>
#include <set>

#include "support/errors.hpp"
#include "support/files.hpp"

using namespace kvpress::test;

TEST_CASE("includes point one way, and the engine knows no press") {
  const std::vector<std::string> engine{"core", "ops", "cache", "press", "session", "model", "pipeline"};
  std::map<std::string, std::set<std::string>> allowed{{"text", {"core", "text"}},
                                                       {"presses", {"core", "ops", "press", "presses"}}};
  for (auto layer = engine.begin(); layer != engine.end(); ++layer) allowed[*layer] = {engine.begin(), layer + 1};
  allowed["pipeline"].insert("text");

  const std::regex include(R"(#include (<kvpress/|")(\w+)/)");
  int includes = 0;
  for (const auto& [layer, may_use] : allowed) {
    const auto headers = source_dir() / (layer == "presses" ? "" : "include/kvpress") / layer;
    for (const auto& folder : {headers, source_dir() / "src" / layer}) {
      for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
        const std::string text = file.is_regular_file() ? read_bytes(file) : "";
        for (std::sregex_iterator match(text.begin(), text.end(), include), end; match != end; ++match, ++includes) {
          CAPTURE(file.path(), match->str());
          CHECK(may_use.contains(match->str(2)));
          CHECK((folder != headers || match->str(1) != "\""));  // Public headers use only public ones.
        }
      }
    }
  }
  CHECK(includes > 200);
}
