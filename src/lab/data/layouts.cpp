#include "data/layouts.hpp"

#include <map>

#include "core/fail.hpp"
#include "data/literals.hpp"
#include "data/words.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// One of the tasks of LongBench (https://arxiv.org/abs/2308.14508), whose records come without any instruction.
struct LongBenchTask {
  std::string_view instruction;  ///< Goes between the context and the record's `input`.
  bool has_examples = false;
  std::string_view own_measure;  ///< If matching cannot stand in for it
};

const LongBenchTask* longbench_task(const Record& record) {
  constexpr LongBenchTask answer{.instruction = "Answer from the text above, in as few words as you can.\nQuestion: "};
  constexpr LongBenchTask answer_zh{.instruction = "请依据上文，尽量简短地作答。\n问题："};
  constexpr LongBenchTask examples{.instruction = "Complete this like the examples above, and add nothing else.\n",
                                   .has_examples = true};
  constexpr LongBenchTask summary{.instruction = "Summarize the text above.\n", .own_measure = "ROUGE"};
  constexpr LongBenchTask code{.own_measure = "edit similarity"};
  static const std::map<std::string, LongBenchTask> tasks{
      {"narrativeqa", answer},
      {"qasper", answer},
      {"multifieldqa_en", answer},
      {"multifieldqa_zh", answer_zh},
      {"hotpotqa", answer},
      {"2wikimqa", answer},
      {"musique", answer},
      {"triviaqa", examples},
      {"trec", examples},
      {"lsht", examples},
      {"passage_count",
       {.instruction =
            "Some of the paragraphs above are repeated. How many different ones are there? Give the number alone."}},
      {"passage_retrieval_en",
       {.instruction = "Which paragraph above does this summarize? Reply with \"Paragraph\" and its number.\n"}},
      {"passage_retrieval_zh", {.instruction = "下面的摘要概括了上文的哪一段？请用“段落”加编号作答。\n"}},
      {"gov_report", summary},
      {"qmsum", summary},
      {"multi_news", summary},
      {"vcsum", summary},
      {"samsum", {.instruction = examples.instruction, .own_measure = "ROUGE"}},
      {"dureader", {.instruction = answer_zh.instruction, .own_measure = "ROUGE"}},
      {"lcc", code},
      {"repobench-p", code}};
  const Field field = record.find({"task", "dataset"});
  if (!field.is_text()) return nullptr;
  std::string name = fold_text(field.text());
  if (name.ends_with("_e") || name.ends_with("-e")) name.resize(name.size() - 2);  // LongBench-E
  const auto found = tasks.find(name);
  // Others use these names too, but only LongBench calls its references `answers`.
  return found != tasks.end() && record.find({"answers"}) ? &found->second : nullptr;
}

/// As in LongBench, where `input` is the question.
bool asks_beside_context(const Record& record) {
  return record.find({"context"}) && !record.find({"question"}) &&
         (record.find({"input", "query"}) || longbench_task(record) != nullptr);
}

bool is_ruler_task(std::string_view name) {
  static const Regex names(R"(^(niah.*|vt|cwe|fwe|qa_[0-9]+)$)");
  return is_all(names, fold_text(name));
}

}  // namespace

bool is_passage(const Record& record) {
  return (record.find({"input"}) && record.find({"outputs"})) ||
         (record.find({"context"}) && record.find({"question", "task"})) ||
         (asks_beside_context(record) && !record.find({"problem", "prompt"}));
}

Passage passage_of(const Record& record) {
  if (longbench_task(record) != nullptr && !record.find({"context"}))
    fail("{}: context is missing or empty, and LongBench's input is only the question", record.place);
  Passage passage{record.text({"context", "input"}), record.text_or_empty({"question"})};
  if (asks_beside_context(record)) {
    const std::string asked = record.text_or_empty({"input", "query"});
    const LongBenchTask* const task = longbench_task(record);
    if (task == nullptr && contains(asked, passage.context)) {
      passage.context = asked;  // It is the whole prompt.
    } else {
      passage.question = fmt::format("\n\n{}{}", task != nullptr ? task->instruction : "", asked);
    }
  }
  const std::string listed = with_choices(passage.question, record);
  if (listed != passage.question) {
    // Beside a list of options, the reference may be the text of one.
    passage.question = fmt::format("\n\n{}\n\nReply with the letter {}of the right choice.", trim(listed),
                                   record.find({"options", "choices"}) ? "and the text " : "");
  }
  return passage;
}

std::string task_of(const Record& record) {
  return asks_beside_context(record) ? record.text_or_empty({"task", "dataset"}) : record.text_or_empty({"task"});
}

void adopt_path_task(Record& record, const std::filesystem::path& file) {
  if (record.find({"task"})) return;
  const std::filesystem::path folder = absolute(file).lexically_normal().parent_path().filename();
  for (const std::string& name : {folder.string(), file.stem().string()}) {
    if (is_ruler_task(name)) record.fields["task"] = fold_text(name);
  }
}

bool needs_task(const Record& record) {
  const Field outputs = record.find({"outputs"});
  return outputs && !record.find({"task", "answers"}) && text_references(outputs.json()).size() > 1;
}

size_t cluster_of(const Record& record, std::string_view problem) {
  const Field context = record.find({"context", "Patient Note"});
  return std::hash<std::string_view>()(context.is_text() ? trim(context.text()) : problem);
}

Json plain_answers(const Record& record) {
  const Field field = record.find({"answers"});
  if (!field) return {};
  const Json answers = field.is_text() ? parse_literal(trim(field.text())).value_or(Json()) : field.json();
  const auto has_text = [](const Json& answer) { return answer.contains("text"); };
  if (has_text(answers)) return answers.at("text");
  if (!answers.is_array() || !std::ranges::all_of(answers, has_text)) return field.json();
  Json texts = Json::array();
  for (const Json& answer : answers) texts.push_back(answer.at("text"));
  return texts;
}

bool can_be_matched(const Record& record) {
  const LongBenchTask* const task = longbench_task(record);
  return task == nullptr || task->own_measure.empty();
}

Matching matching_of(const Record& record, std::span<const std::string> references) {
  if (const LongBenchTask* const task = longbench_task(record)) {
    if (!task->own_measure.empty()) {
      fail(
          "{}: LongBench scores {} by {}, and kvpress only looks for the answer in a reply; choose a task with short "
          "answers",
          record.place, record.text({"task", "dataset"}), task->own_measure);
    }
    return {.any = true, .first_line = task->has_examples};
  }
  if (std::vector<AnswerChoice> choices = marked_choices(record, references); !choices.empty())
    return {.by = Matching::By::choice, .choices = std::move(choices)};
  const std::string task = task_of(record);
  const bool is_qa = fold_text(task).starts_with("qa");
  if (is_ruler_task(task)) return {.by = Matching::By::substring, .any = is_qa};
  return {.any = is_qa || record.find({"answers"})};
}

}  // namespace kvpress::detail
