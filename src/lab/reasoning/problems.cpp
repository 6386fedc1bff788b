#include "reasoning/problems.hpp"

#include <fmt/ranges.h>

#include <array>

#include "core/fail.hpp"
#include "data/doubts.hpp"
#include "data/layouts.hpp"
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
  const std::string context = record.text_or_empty({"context"});
  const std::string question = context.empty() ? problem_of(record) : record.text({"problem", "question", "input"});
  return fmt::format("{}{}\n\nThink step by step, and put the letter of the best choice within \\boxed{{}}.",
                     contains(question, context) ? "" : context + "\n\n", with_choices(question, record));
}

std::string passage_prompt(const Record& record) {
  if (!record.find({"context", "input"})) return problem_in(record, "input");
  const auto [context, question] = passage_of(record);
  std::string input = record.text_or_empty({"input"});
  const bool input_has_it_all = contains(input, trim(context)) && contains(input, trim(question));
  return input_has_it_all ? std::move(input) : context + "\n" + question;
}

std::string ruler_prompt(const Record& record) {
  const std::string prefix = record.text_or_empty({"answer_prefix"});
  return prefix.empty() ? passage_prompt(record) : fmt::format("{}\n{}", passage_prompt(record), trim(prefix));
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
  if (is_passage(record)) return "ruler";
  if (!choices_of(record).empty()) return "medxpertqa";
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
  if (mode != "ruler") return field ? field.json() : Json();
  if (field) {
    // Better now than when the model has run.
    check_references(field);
    if (!can_be_matched(record)) matching_of(record, {});
    return field.json();
  }
  Json answers = can_be_matched(record) ? plain_answers(record) : Json();
  check_references(Field(answers, record.place + ", answers"));
  return answers;
}

std::string answer_json(const Json& answer) { return answer.is_null() ? reasoning::Row().answer : answer.dump(); }

Record input_of(const reasoning::Row& row) {
  Json fields = parse_json(row.input, row.place);
  return {fields.is_object() ? std::move(fields) : Json::object(), row.place};
}

std::vector<reasoning::Row> problems_of(std::vector<Record> records, const std::filesystem::path& file,
                                        const std::string& mode, bool resumes) {
  std::vector<reasoning::Row> rows;
  std::vector<AnsweredRecord> answered;
  std::vector<AnsweredRecord> graded_by_value;
  for (Record& record : records) {
    const std::string own = choose_mode(mode, record, file);
    if (own == "ruler") adopt_path_task(record, file);
    const Json answer = reference_answer(own, record);
    if (own == "ruler" || own == "medxpertqa") answered.push_back({&record, as_texts(answer)});
    if (own == "ruler" || own == "math") graded_by_value.push_back({&record, as_texts(answer)});
    rows.push_back({.index = std::ssize(rows), .place = record.place, .mode = own, .answer = answer_json(answer)});
  }
  if (!resumes) refuse_doubts(graded_by_value);
  settle_answer_form(answered);
  for (reasoning::Row& row : rows) {
    const Record record = std::move(records[row.index]);  // So that its memory goes as the rows grow
    row.prompt = make_prompt(row.mode, record);
    row.input = record.fields.dump();
    row.prompt.shrink_to_fit();
    row.input.shrink_to_fit();
  }
  return rows;
}

}  // namespace kvpress::detail

std::vector<kvpress::reasoning::Row> kvpress::reasoning::read_problems(const std::filesystem::path& file,
                                                                       const std::string& mode,
                                                                       const std::string& encoding) {
  return detail::problems_of(detail::read_records(file, encoding), file, mode);
}
