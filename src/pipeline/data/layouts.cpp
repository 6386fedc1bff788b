#include "pipeline/data/layouts.hpp"

#include <map>

#include "core/fail.hpp"
#include "pipeline/data/literals.hpp"
#include "pipeline/data/words.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t max_choices = 1000;

/// One of the tasks of LongBench (https://arxiv.org/abs/2308.14508), whose rows come without any instruction.
struct LongBenchTask {
  std::string_view instruction;  ///< Goes between the context and the row's `input`.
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

struct Choice {
  std::string label;
  std::string text;
};

std::vector<Choice> choices_in(const Field& options) {
  if (options.json().size() > max_choices) options.refuse(fmt::format("has more than {} choices", max_choices));
  std::vector<Choice> choices;
  if (options.is_object()) {
    for (const auto& [label, text] : options.json().items()) choices.push_back({label, as_text(text)});
    return choices;
  }
  for (const Field& option : options.items()) {
    const std::string by_place(1, static_cast<char>('A' + choices.size() % 26));
    choices.push_back({option.is_object() ? option["letter"].text() : by_place,
                       as_text((option.is_object() ? option["content"] : option).json())});
  }
  return choices;
}

std::vector<Choice> choices_of(const Record& record) {
  const Field options = record.find({"options", "choices"});
  if (options.is_text()) {
    const std::optional<Json> literal = parse_literal(options.text());
    if (!literal) options.refuse("must be a list or a dict, as JSON or Python write them");
    return choices_in(Field(*literal, record.place + ", options"));
  }
  if (options) return choices_in(options);
  std::vector<Choice> choices;
  for (char letter = 'A'; letter <= 'J'; ++letter) {
    const std::string text = record.text_or_empty({fmt::format("choice_{}", letter)});
    if (!text.empty()) choices.push_back({{letter}, std::string(trim(text))});
  }
  return choices;
}

/// Whether the references name choices by their letters. Throws if they name them in no sure way.
bool are_letters(const Record& record, std::span<const std::string> references) {
  const std::vector<Choice> choices = choices_of(record);
  if (choices.empty()) return false;
  bool all_letters = true;
  for (const std::string& reference : references) {
    const std::string label = choice_label(reference);
    if (!is_number(label) && std::ranges::count(choices, label, [](const Choice& c) { return to_upper(c.label); }) > 0)
      continue;
    all_letters = false;
    const Words words(reference);
    if (std::ranges::none_of(choices, [&](const Choice& choice) { return words.hold(choice.text); }))
      fail("{}: the answer {:?} is neither the letter nor the text of a choice", record.place, reference);
  }
  return all_letters;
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
                                   record.find({"choice_A"}) ? "" : "and the text ");
  }
  return passage;
}

std::string with_choices(std::string question, const Record& record) {
  const std::vector<Choice> choices = choices_of(record);
  // A stem may mention a choice's words, so its letter must stand before them too.
  const auto is_listed = [&](const Choice& choice) {
    return std::ranges::any_of(std::array{") ", ". ", ": "},
                               [&](const char* mark) { return contains(question, choice.label + mark + choice.text); });
  };
  if (std::ranges::all_of(choices, is_listed)) return question;
  question += "\n\nAnswer choices:";
  for (const Choice& choice : choices) question += fmt::format("\n({}) {}", choice.label, choice.text);
  return question;
}

std::string choice_label(std::string_view reference) {
  std::string label = to_upper(trim(reference));
  std::erase_if(label, [](char c) { return c == '(' || c == ')' || c == '.'; });
  return label;
}

std::string task_of(const Record& record) {
  return asks_beside_context(record) ? record.text_or_empty({"task", "dataset"}) : record.text_or_empty({"task"});
}

void adopt_folder_task(Record& record, const std::filesystem::path& file) {
  const std::string folder = absolute(file).lexically_normal().parent_path().filename().string();
  if (is_ruler_task(folder) && !record.find({"task"})) record.fields["task"] = fold_text(folder);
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
  if (are_letters(record, references)) return {.by = Matching::By::letter, .any = true};
  const std::string task = task_of(record);
  const bool is_like_longbench =
      record.find({"answers"}) && (asks_beside_context(record) || record.fields.contains("all_classes"));
  return {.by = is_ruler_task(task) ? Matching::By::substring : Matching::By::words,
          .any = fold_text(task).starts_with("qa") || (is_like_longbench && !is_ruler_task(task))};
}

}  // namespace kvpress::detail
