#include <regex>
#include <set>
#include <sstream>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress::test;

namespace {

std::vector<std::filesystem::path> pages() {
  std::vector<std::filesystem::path> all{source_dir() / "README.md"};
  for (const auto& file : std::filesystem::recursive_directory_iterator(source_dir() / "docs")) {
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

std::vector<std::smatch> matches(const std::string& text, const std::regex& pattern) {
  return {std::sregex_iterator(text.begin(), text.end(), pattern), std::sregex_iterator()};
}

/// Whole words, with dashes for underscores, as the program reads them.
std::set<std::string> flags_in(const std::string& text) {
  static const std::regex flag(R"((?:^|[\s`,])(--[a-z][\w-]*))");
  std::set<std::string> flags;
  for (const std::smatch& match : matches(text, flag)) {
    std::string word = match.str(1);
    std::ranges::replace(word, '_', '-');
    flags.insert(word);
  }
  return flags;
}

const std::map<std::string, std::set<std::string>>& flags_by_command() {
  static const auto all = [] {
    std::map<std::string, std::set<std::string>> flags;
    for (const char* const command : {"generate", "chat", "serve", "bench", "eval", "inspect", "teacher", "student",
                                      "score", "profile", "doctor", "check", "presses", "demo"})
      flags[command] = flags_in(output_of({command, "--help"}));
    return flags;
  }();
  return all;
}

/// The flags that follow a command which lacks them, and those in the rest of the text that no command has.
std::vector<std::string> unknown_flags(const std::string& page) {
  // Of CMake, torchrun, bench/compare, the scripts, grading_agreement.py, vllm-router and lm-eval
  std::set<std::string> known = flags_in(
      "--build --install --component --prefix --config --no-python --nproc-per-node --only --rounds --counts --gpus "
      "--logs --all --disagreements --policy --worker-urls --tasks --model-args");
  for (const auto& [command, flags] : flags_by_command()) known.insert(flags.begin(), flags.end());
  std::vector<std::string> unknown;
  std::ranges::set_difference(flags_in(page), known, std::back_inserter(unknown));

  const std::string unbroken = std::regex_replace(page, std::regex(R"(\\\n)"), " ");
  for (const std::smatch& line : matches(unbroken, std::regex(R"((?:kvpress|scripts/run) (\w+)([^`|\n]*))"))) {
    const auto command = flags_by_command().find(line.str(1));
    if (command == flags_by_command().end()) continue;
    for (const std::string& flag : flags_in(line.str(2))) {
      if (known.contains(flag) && !command->second.contains(flag)) unknown.push_back(command->first + " " + flag);
    }
  }
  return unknown;
}

/// As GitHub makes them of headings.
std::set<std::string> anchors_in(const std::filesystem::path& page) {
  std::set<std::string> anchors;
  std::istringstream lines(read_bytes(page));
  bool in_code = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("```")) in_code = !in_code;
    if (in_code || !line.starts_with('#')) continue;
    std::string anchor;
    for (const unsigned char c : line.substr(line.find(' ') + 1)) {
      if (c == ' ' || c == '-') anchor += '-';
      if (std::isalnum(c) != 0 || c == '_') anchor += static_cast<char>(std::tolower(c));
    }
    anchors.insert(anchor);
  }
  return anchors;
}

std::vector<std::string> broken_links(const std::filesystem::path& page) {
  const std::string text = read_bytes(page);
  std::vector<std::string> broken;
  for (const std::smatch& link : matches(text, std::regex(R"([^&]\]\((?!http)(([^)#]*)(?:#([^)]+))?)\))"))) {
    const std::filesystem::path target = link.length(2) == 0 ? page : page.parent_path() / link.str(2);
    if (!exists(target) || (link[3].matched && !anchors_in(target).contains(link.str(3))))
      broken.push_back(link.str(1));
  }
  return broken;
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

TEST_CASE("the docs' flags exist, each in the command that it is given to") {
  CHECK(unknown_flags("`--mod` is the start of `--model`.\nkvpress doctor --device cpu \\\n  --mem_len 4") ==
        std::vector<std::string>{"--mod", "doctor --mem-len"});
  for (const auto& page : pages()) {
    CAPTURE(page);
    CHECK_THAT(unknown_flags(read_bytes(page)), Catch::Matchers::IsEmpty());
  }
}

TEST_CASE("the docs' links lead to files and headings") {
  const TemporaryFolder folder;
  write_bytes(folder / "page.md", "# The `hook`, again\n[a](#the-hook-again) [b](page.md#the-hook) [c](other.md)");
  CHECK(broken_links(folder / "page.md") == std::vector<std::string>{"page.md#the-hook", "other.md"});
  for (const auto& page : pages()) {
    CAPTURE(page);
    CHECK_THAT(broken_links(page), Catch::Matchers::IsEmpty());
  }
}

TEST_CASE("the docs list every press") {
  const std::string table = read_bytes(source_dir() / "docs/presses.md");
  for (const auto& press : kvpress::builtin_presses().describe())
    CHECK_THAT(table, Catch::Matchers::ContainsSubstring("`" + press.name + "`"));
}
