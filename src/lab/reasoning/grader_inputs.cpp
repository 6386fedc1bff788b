#include <set>

#include "core/files.hpp"
#include "reasoning/problems.hpp"
#include "reasoning/scores.hpp"

namespace kvpress::detail {
namespace {

/// The last fenced block, or nothing.
std::string code_in(const std::string& response) {
  const size_t end = response.rfind("```");
  const size_t fence = end == 0 || end == std::string::npos ? std::string::npos : response.rfind("```", end - 1);
  const size_t start = fence == std::string::npos ? fence : response.find('\n', fence);
  return start < end ? response.substr(start + 1, end - start - 1) : "";
}

/// IFEval's grader reads JSON Lines, and LiveCodeBench's an array.
std::string grader_input(const Score& score) {
  std::string lines;
  OrderedJson programs = OrderedJson::array();
  for (size_t i = 0; i < score.rows.size(); ++i) {
    const StoredRow& row = score.rows[i];
    const std::string& response = score.outcomes[i].text;
    const auto id = [&](const char* key) { return input_of(row).fields.value(key, Json(row.index)); };
    if (score.mode == "ifeval") {
      lines += dump({{"key", id("key")}, {"prompt", row.prompt}, {"response", response}}) + "\n";
    } else {
      programs.push_back({{"question_id", id("question_id")}, {"code_list", OrderedJson::array({code_in(response)})}});
    }
  }
  return score.mode == "ifeval" ? lines : dump(programs, 1) + "\n";
}

}  // namespace

void write_grader_inputs(std::span<Score> scores, const std::filesystem::path& folder, const Notify& note) {
  std::set<std::string> names_taken;
  for (Score& score : scores) {
    if (!has_official_grader(score.mode)) continue;
    std::string name = fmt::format("{}.{}.{}", score.mode, score.method.substr(0, 100), score.mem_len);
    if (!score.distinction.empty()) name += "." + score.label().substr(0, 60);
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '_');
    while (!names_taken.insert(name).second) name += '_';
    score.grader_input = folder / (name + (score.mode == "ifeval" ? ".responses.jsonl" : ".responses.json"));
    write_atomically(score.grader_input, grader_input(score));
    note(fmt::format("wrote {} for the official {} grader", score.grader_input.string(), score.mode));
  }
}

}  // namespace kvpress::detail
