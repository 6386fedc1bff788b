#include "pipeline/reasoning/prompts.hpp"

#include <fmt/ranges.h>

#include <array>

#include "core/fail.hpp"
#include "press/spec.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr std::array<std::string_view, 6> modes{"math", "ifeval", "medcalc", "medxpertqa", "ruler", "livecodebench"};

std::string problem_of(const Record& record) { return record.text({"problem", "question", "Question"}); }

/// The field that the mode's own data set uses, or else the usual ones.
std::string problem_in(const Record& record, std::string_view field) {
  return record.text({field, "problem", "question", "Question"});
}

std::string medcalc_prompt(const Record& record) {
  const bool is_the_data_set =
      record.find({"Patient Note", "Ground Truth Answer"}) && record.find({"Lower Limit", "Output Type"});
  const std::string note = is_the_data_set ? record.text({"Patient Note"}) : record.text_or_empty({"Patient Note"});
  return fmt::format(
      "{}{}\n\nWork it out step by step, and put the final value alone, without units, within \\boxed{{}}. "
      "Write a date as MM/DD/YYYY.",
      note.empty() ? "" : "Patient note:\n" + note + "\n\nQuestion: ", problem_of(record));
}

std::string medxpertqa_prompt(const Record& record) {
  std::string prompt = problem_of(record);
  const Field field = record.find({"options"});
  // CSV holds them as text.
  const Json document = field.is_text() ? parse_json(field.text(), record.place + ", options")
                        : field         ? field.json()
                                        : Json::array();
  const Field options(document, record.place + ", options");
  std::vector<std::pair<std::string, std::string>> choices;
  if (options.is_object()) {
    for (const auto& [letter, content] : document.items()) choices.emplace_back(letter, as_text(content));
  } else {
    for (const Field& option : options.items()) {
      const std::string by_place(1, static_cast<char>('A' + choices.size() % 26));
      choices.emplace_back(option.is_object() ? option["letter"].text() : by_place,
                           as_text((option.is_object() ? option["content"] : option).json()));
    }
  }
  // A stem may mention an option's words, so its letter must stand before them too.
  const auto is_listed = [&](const auto& choice) {
    return std::ranges::any_of(std::array{") ", ". ", ": "}, [&](const char* mark) {
      return prompt.find(choice.first + mark + choice.second) != std::string::npos;
    });
  };
  if (!std::ranges::all_of(choices, is_listed)) {
    prompt += "\n\nAnswer choices:";
    for (const auto& [letter, content] : choices) prompt += fmt::format("\n({}) {}", letter, content);
  }
  return prompt + "\n\nThink step by step, and put the letter of the best choice within \\boxed{}.";
}

std::string ruler_prompt(const Record& record) {
  std::string prompt = record.text_or_empty({"input"});
  if (prompt.empty() && record.find({"context"}))
    prompt = record.text({"context"}) + "\n" + record.text_or_empty({"question"});
  if (prompt.empty()) prompt = problem_in(record, "input");
  const std::string prefix = record.text_or_empty({"answer_prefix"});
  return prefix.empty() ? prompt : fmt::format("{}\n{}", prompt, trim(prefix));
}

std::string livecodebench_prompt(const Record& record) {
  const std::string starter = record.text_or_empty({"starter_code"});
  return fmt::format("{}\n\n{}Give the whole Python solution in one code block at the end.",
                     problem_in(record, "question_content"),
                     starter.empty() ? "The program reads from standard input and writes to standard output. "
                                     : "Complete this code:\n```python\n" + starter + "\n```\n\n");
}

}  // namespace

std::string choose_mode(const std::string& wanted, const Record& record, const std::filesystem::path& file) {
  if (!wanted.empty() && wanted != "auto") {
    if (std::ranges::count(modes, fold_name(wanted)) == 0)
      fail("unknown mode {:?}; expected one of {}", wanted, fmt::join(modes, ", "));
    return fold_name(wanted);
  }
  if (record.find({"instruction_id_list"})) return "ifeval";
  if (record.find({"Patient Note", "Lower Limit"})) return "medcalc";
  if (record.find({"options"})) return "medxpertqa";
  if (record.find({"question_content"})) return "livecodebench";
  if ((record.find({"input"}) && record.find({"outputs"})) ||
      (record.find({"context"}) && record.find({"question", "task"})))
    return "ruler";
  const std::string name = fold_name(file.filename().string());
  for (const std::string_view mode : modes) {
    if (mode != "math" && name.find(mode.substr(0, 8)) != std::string::npos) return std::string(mode);
  }
  return "math";
}

bool has_problem(const Record& record) {
  return record.find({"problem", "question", "question_content", "context"}) || record.find({"prompt"}).is_text() ||
         record.find({"input"}).is_text();
}

std::string make_prompt(const std::string& mode, const Record& record) {
  if (mode == "ifeval") return problem_in(record, "prompt");
  if (mode == "medcalc") return medcalc_prompt(record);
  if (mode == "medxpertqa") return medxpertqa_prompt(record);
  if (mode == "ruler") return ruler_prompt(record);
  if (mode == "livecodebench") return livecodebench_prompt(record);
  if (!record.find({"problem", "question"}) && record.find({"prompt"})) return record.text({"prompt"});
  return problem_of(record) + "\n\nReason step by step, and put the final answer within \\boxed{}.";
}

Json reference_answer(const std::string& mode, const Record& record) {
  const std::string_view own = mode == "medxpertqa" ? "label" : mode == "ruler" ? "outputs" : "answer";
  const Field field = record.find({own, "answer", "gt", "Ground Truth Answer"});
  if (field.is_object()) field.refuse("must be text, a number or a list");
  return field ? field.json() : Json();
}

}  // namespace kvpress::detail
