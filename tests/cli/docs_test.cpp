#include <regex>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress::test;

namespace {

std::vector<std::filesystem::path> pages() {
  std::vector<std::filesystem::path> all{source_dir() / "README.md"};
  for (const auto& file : std::filesystem::directory_iterator(source_dir() / "docs")) {
    if (file.path().extension() == ".md") all.push_back(file);
  }
  return all;
}

/// Each fenced block of `language`, with the line before it.
std::vector<std::pair<std::string, std::string>> blocks(const std::string& text, const std::string& language) {
  std::vector<std::pair<std::string, std::string>> found;
  const std::string fence = "\n```" + language + "\n";
  for (size_t at = text.find(fence); at != std::string::npos; at = text.find(fence, at + 1)) {
    const size_t line = text.rfind('\n', at - 1) + 1;
    const size_t start = at + fence.size();
    found.emplace_back(text.substr(line, at - line), text.substr(start, text.find("```", start) - start));
  }
  return found;
}

}  // namespace

TEST_CASE("the docs' C++ comes from files that are built and run") {
  int count = 0;
  for (const auto& page : pages()) {
    for (const auto& [before, code] : blocks(read_bytes(page), "cpp")) {
      CAPTURE(page, ++count);
      std::smatch source;
      REQUIRE(std::regex_match(before, source, std::regex("<!-- from (.+) -->")));
      CHECK_THAT(read_bytes(source_dir() / source.str(1)), Catch::Matchers::ContainsSubstring(code));
    }
  }
  CHECK(count >= 5);
}

TEST_CASE("the docs' commands run") {
  real_model_folder();
  int count = 0;
  for (const auto& page : pages()) {
    const TemporaryFolder folder;
    create_directory_symlink(source_dir() / "examples", folder / "examples");
    for (const auto& [before, commands] : blocks(read_bytes(page), "sh")) {
      CAPTURE(page, commands, ++count);
      const std::string direct = std::regex_replace(commands, std::regex("scripts/run "), "kvpress ");
      output_of({"--version"}, "",
                fmt::format("set -e; cd '{}'; PATH=$(dirname \"$1\"):$PATH\n{}", folder.path().string(), direct));
    }
  }
  CHECK(count >= 5);
}

TEST_CASE("the docs' links and flags exist, and every press is listed") {
  std::string help;
  for (const char* const command :
       {"generate", "chat", "serve", "bench", "eval", "inspect", "teacher", "student", "score", "profile", "doctor"}) {
    help += output_of({command, "--help"});
  }
  // Of CMake, torchrun, bench/compare, the scripts, grading_agreement.py, vllm-router and lm-eval
  help +=
      "--build --install --component --prefix --config --no-python --nproc-per-node --only --rounds --counts --gpus "
      "--logs "
      "--disagreements --policy --worker-urls --tasks --model-args";
  const std::regex link_or_flag(R"([^&]\]\((?!http)([^)#]+)|[ `](--[a-z][\w-]*))");
  for (const auto& page : pages()) {
    const std::string text = read_bytes(page);
    for (std::sregex_iterator match(text.begin(), text.end(), link_or_flag), end; match != end; ++match) {
      CAPTURE(page, match->str());
      CHECK(exists(page.parent_path() / match->str(1)));
      CHECK(help.find(std::regex_replace(match->str(2), std::regex("_"), "-")) != std::string::npos);
    }
  }
  const std::string table = read_bytes(source_dir() / "docs/presses.md");
  for (const auto& press : kvpress::builtin_presses().describe())
    CHECK_THAT(table, Catch::Matchers::ContainsSubstring("`" + press.name + "`"));
}
