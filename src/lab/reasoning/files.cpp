#include <kvpress/reasoning/files.hpp>
#include <set>

#include "core/fail.hpp"
#include "data/doubts.hpp"
#include "data/layouts.hpp"
#include "data/literals.hpp"
#include "reasoning/prompts.hpp"
#include "text/unicode.hpp"

namespace kvpress::reasoning {
namespace {

using detail::fail;
using detail::Field;
using detail::Json;
using detail::OrderedJson;
using detail::Record;

constexpr int64_t format_version = 1;
constexpr std::array output_fields{"think", "teacher_text", "student_text", "meta"};

std::string answer_json(const Json& answer) { return answer.is_null() ? R"("")" : answer.dump(); }

/// The row's own fields, or its meta's, or those of the input row in its meta.
std::optional<Record> find_problem(const Record& record) {
  const Field meta = record.find({"meta"});
  std::vector<const Json*> candidates{&record.fields};
  if (meta.is_object()) {
    for (const Json& inner : meta.json()) {
      if (inner.is_object()) candidates.push_back(&inner);
    }
    candidates.push_back(&meta.json());
  }
  for (const Json* const fields : candidates) {
    if (Record candidate{*fields, record.place}; has_problem(candidate)) return candidate;
  }
  return std::nullopt;
}

/// Undoes what a spreadsheet or pandas did to a trace: other spellings of its columns, and `meta` as text.
void restore_outputs(Record& record) {
  auto& fields = record.fields.get_ref<Json::object_t&>();
  for (const char* const name : output_fields) {
    if (fields.contains(name)) continue;
    const auto spelled = std::ranges::find(fields, detail::column_key(name),
                                           [](const auto& field) { return detail::column_key(field.first); });
    if (spelled != fields.end()) fields[name] = std::move(fields.extract(spelled).mapped());
  }
  if (const Field meta = record.find({"meta"}); meta.is_text() && meta.text().starts_with('{')) {
    std::optional<Json> literal = detail::parse_literal(meta.text());
    if (!literal) meta.refuse("starts like a dict, but is none; is it cut short?");
    fields["meta"] = std::move(*literal);
  }
}

Row read_trace(Record record, const std::filesystem::path& file, const std::string& wanted_mode) {
  restore_outputs(record);
  const Field fields(record.fields, record.place);
  const Json no_meta = Json::object();
  const Field meta = fields["meta"].is_object() ? fields["meta"] : Field(no_meta, record.place);
  if (meta["format_version"] && meta["format_version"].integer(1) > format_version)
    meta["format_version"].refuse("is newer than this kvpress");
  Row row{.index = meta["row"] && meta["row"].json().is_number_unsigned() ? meta["row"].integer(0) : -1,
          .place = record.place,
          .think = fields["think"].text(),
          .teacher_text = fields["teacher_text"].text_or(""),
          .student_text = fields["student_text"].text_or(""),
          .meta = meta.json().dump()};

  std::optional<Record> problem = find_problem(record);
  const bool ours = meta["format_version"] && (wanted_mode.empty() || wanted_mode == meta["mode"].text_or(""));
  row.mode = choose_mode(ours ? meta["mode"].text() : wanted_mode, problem.value_or(record), file);
  if (problem && row.mode == "ruler" && !meta["format_version"]) adopt_path_task(*problem, file);
  if (ours) {
    row.prompt = meta["prompt"].text_or("");
  } else if (problem) {
    row.prompt = make_prompt(row.mode, *problem);
  } else if (const size_t opening = row.teacher_text.find("<think>"); opening != std::string::npos) {
    row.prompt = detail::trim(std::string_view(row.teacher_text).substr(0, opening));
  }
  if (record.separator != '\0' && row.prompt.empty() && row.think.empty() && row.teacher_text.empty() &&
      row.student_text.empty())
    fail("{}: the row has no problem, no trace and no reply", record.place);
  Json input = meta["format_version"] ? meta["input"].json() : problem ? problem->fields : Json::object();
  if (problem && !meta["format_version"]) {
    for (const char* const output : output_fields) input.erase(output);
  }
  row.input = input.dump();
  const Json answer = reference_answer("", record);
  if (!answer.is_null() && row.mode == "ruler") check_references(Field(answer, record.place + ", answer"));
  row.answer = answer_json(answer.is_null() && problem ? reference_answer(row.mode, *problem) : answer);
  return row;
}

}  // namespace

std::string Row::json() const {
  OrderedJson all_meta{{"format_version", format_version}, {"row", index}, {"mode", mode}};
  all_meta.update(OrderedJson::parse(meta));
  all_meta.update({{"row", index}, {"mode", mode}, {"prompt", prompt}, {"input", OrderedJson::parse(input)}});
  return detail::dump({{"think", think},
                       {"teacher_text", teacher_text},
                       {"student_text", student_text},
                       {"answer", OrderedJson::parse(answer)},
                       {"meta", all_meta}});
}

std::vector<Row> read_problems(const std::filesystem::path& file, const std::string& mode,
                               const std::string& encoding) {
  return detail::problems_of(detail::read_records(file, encoding), file, mode);
}

std::vector<Row> read_traces(std::span<const std::filesystem::path> files, const std::string& mode,
                             const std::string& encoding) {
  std::vector<Row> rows;
  std::set<int64_t> indices;
  std::set<std::filesystem::path> seen;
  for (const std::filesystem::path& file : files) {
    // A rank that had no rows leaves an empty file.
    if (std::error_code error; files.size() > 1 && is_regular_file(file, error) && is_empty(file, error)) continue;
    if (!seen.insert(absolute(file).lexically_normal()).second) continue;
    for (Record& record : detail::read_records(file, encoding)) {
      rows.push_back(read_trace(std::move(record), file, mode));
      indices.insert(rows.back().index);
    }
  }
  if (rows.empty()) fail("the files have no rows");
  if (indices.size() == rows.size() && !indices.contains(-1)) {
    std::ranges::sort(rows, {}, &Row::index);
  } else {
    for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i].index = i;
  }
  return rows;
}

}  // namespace kvpress::reasoning

std::vector<kvpress::reasoning::Row> kvpress::detail::problems_of(std::vector<Record> records,
                                                                  const std::filesystem::path& file,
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
    rows.push_back(
        {.index = std::ssize(rows), .place = record.place, .mode = own, .answer = reasoning::answer_json(answer)});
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
