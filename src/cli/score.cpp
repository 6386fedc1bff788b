#include <kvpress/pipeline/teacher_student.hpp>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "pipeline/data/records.hpp"
#include "pipeline/reasoning/grading.hpp"

namespace kvpress::cli {
namespace {

using detail::Field;
using detail::Json;

/// The rows of one method at one budget, from all ranks.
struct Group {
  std::string method;
  int64_t mem_len = 0;
  std::string mode;
  std::string model;
  std::vector<std::pair<Row, std::string>> responses;
  std::set<std::pair<std::string, std::string>> seen;
  double kept_per_head = 0;
  double cache_bytes = 0;
};

/// The last fenced block, or nothing.
std::string code_in(const std::string& response) {
  const size_t end = response.rfind("```");
  const size_t fence = end == 0 || end == std::string::npos ? std::string::npos : response.rfind("```", end - 1);
  const size_t start = fence == std::string::npos ? fence : response.find('\n', fence);
  return start < end ? response.substr(start + 1, end - start - 1) : "";
}

class Score {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("files", files_, "Output of teacher or student, from any number of ranks and methods")->required();
    app.add_option("--mode", mode_, "For files that do not state theirs");
    app.add_option("--out", out_, "The folder for the official graders' input; by default that of the first file");
    app.add_flag("--json", json_, "Print one JSON line for each method and budget");
  }

  void run() {
    for (const std::filesystem::path file : files_) {
      if (std::error_code error; files_.size() > 1 && is_regular_file(file, error) && is_empty(file, error)) continue;
      for (const Row& row : read_traces({&file, 1}, mode_)) add(row);
    }
    if (groups_.empty()) detail::fail("the files have no rows");
    Table table({"method", "mem_len", "mode", "rows", "accuracy", "95% interval", "kept per head", "cache"},
                "lrlrrrrr");
    for (const auto& entry : groups_) report(entry.second, table);
    if (!json_) table.show();
  }

 private:
  void add(const Row& row) {
    const Json document = Json::parse(row.meta);
    const Field meta(document, row.place);
    const bool is_student =
        meta["role"] ? meta["role"].text() == "student" : meta["method"] || !row.student_text.empty();
    const Field settings = meta["settings"].otherwise(meta);
    std::string method = is_student ? meta["method"].text_or("student") : "teacher";
    if (!is_student && settings["press"].text_or("none") != "none") method += " under " + settings["press"].text();
    if (settings["compress_prompt_kv"].flag_or(false)) method += " with the prompt";
    const int64_t mem_len = meta["mem_len"] ? meta["mem_len"].integer(0) : 0;

    Group& group = groups_[{row.mode, is_student, mem_len, method, meta["settings"] ? settings.json().dump() : ""}];
    if (meta["row"] && !group.seen.emplace(meta["row"].json().dump(), row.input + row.think).second) {
      return warn("some rows are given twice, and count once");
    }
    std::tie(group.method, group.mem_len, group.mode, group.model) =
        std::tuple(method, mem_len, row.mode, settings["model"].text_or(""));
    const bool all_is_trace = !meta["think_tags"].flag_or(true) && row.teacher_text.empty();
    group.responses.emplace_back(row, is_student ? row.student_text : all_is_trace ? row.think : row.teacher_text);
    group.kept_per_head += meta["kept_per_head"] ? meta["kept_per_head"].number() : 0;
    group.cache_bytes += meta["cache_bytes"] ? meta["cache_bytes"].number() : 0;
  }

  void report(const Group& group, Table& table) {
    std::vector<double> scores;
    for (const auto& [row, response] : group.responses) {
      if (const auto score = grade(row, response)) scores.push_back(*score);
    }
    const auto rows = static_cast<double>(group.responses.size());
    OrderedJson line{{"method", group.method},
                     {"mem_len", group.mem_len},
                     {"mode", group.mode},
                     {"model", group.model},
                     {"rows", group.responses.size()},
                     {"graded", scores.size()},
                     {"accuracy", nullptr},
                     {"kept_per_head", group.kept_per_head / rows},
                     {"cache_bytes", group.cache_bytes / rows}};
    const auto [mean, low, high] = detail::score_interval(scores);
    if (!scores.empty()) line.update({{"accuracy", mean}, {"accuracy_low", low}, {"accuracy_high", high}});
    if (group.mode == "ifeval" || group.mode == "livecodebench") {
      line["grader_input"] = write_grader_input(group);
    } else if (scores.size() < group.responses.size()) {
      warn("some rows have no reference answer, and are not graded");
    }
    if (json_) print_json(line);
    table.add({group.method, group.mem_len > 0 ? std::to_string(group.mem_len) : "-", group.mode,
               std::to_string(group.responses.size()), scores.empty() ? "-" : fmt::format("{:.1f}%", 100 * mean),
               scores.empty() ? "-" : fmt::format("{:.1f} to {:.1f}", 100 * low, 100 * high),
               fmt::format("{:.1f}", group.kept_per_head / rows),
               format_bytes(std::llround(group.cache_bytes / rows))});
  }

  std::string write_grader_input(const Group& group) {
    const bool is_ifeval = group.mode == "ifeval";
    std::string lines;
    OrderedJson programs = OrderedJson::array();
    for (const auto& [row, response] : group.responses) {
      const Json input = Json::parse(row.input);
      if (is_ifeval) {
        lines += detail::dump(
                     {{"key", input.value("key", Json(row.index))}, {"prompt", row.prompt}, {"response", response}}) +
                 "\n";
      } else {
        programs.push_back({{"question_id", input.value("question_id", Json(row.index))},
                            {"code_list", OrderedJson::array({code_in(response)})}});
      }
    }
    std::string name = fmt::format("{}.{}.{}", group.mode, group.method.substr(0, 100), group.mem_len);
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '_');
    while (!written_.insert(name).second) name += '_';
    const std::filesystem::path folder =
        out_.empty() ? std::filesystem::path(files_[0]).parent_path() : std::filesystem::path(out_);
    const std::filesystem::path file = folder / (name + (is_ifeval ? ".responses.jsonl" : ".responses.json"));
    detail::write_atomically(file, is_ifeval ? lines : detail::dump(programs, 1) + "\n");
    note(fmt::format("wrote {} for the official {} grader", file.string(), group.mode));
    return file.string();
  }

  std::vector<std::string> files_;
  std::string mode_;
  std::string out_;
  bool json_ = false;
  std::map<std::tuple<std::string, bool, int64_t, std::string, std::string>, Group> groups_;
  std::set<std::string> written_;
};

}  // namespace

void add_score(CLI::App& program) { add_command<Score>(program, "score", "Grade the output of teacher and student"); }

}  // namespace kvpress::cli
