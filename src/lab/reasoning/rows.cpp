#include "reasoning/rows.hpp"

#include <set>

#include "core/fail.hpp"
#include "data/layouts.hpp"
#include "data/literals.hpp"
#include "reasoning/problems.hpp"
#include "store/upgrade.hpp"
#include "text/thinking.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Meta;
using reasoning::Row;

constexpr int64_t format_version = 1;
constexpr std::array output_fields{"think", "teacher_text", "student_text", "meta"};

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
    const auto spelled =
        std::ranges::find(fields, column_key(name), [](const auto& field) { return column_key(field.first); });
    if (spelled != fields.end()) fields[name] = std::move(fields.extract(spelled).mapped());
  }
  if (const Field meta = record.find({"meta"}); meta.is_text() && meta.text().starts_with('{')) {
    std::optional<Json> literal = parse_literal(meta.text());
    if (!literal) meta.refuse("starts like a dict, but is none; is it cut short?");
    fields["meta"] = std::move(*literal);
  }
}

/// Another tool may mean something else by one of our names. So in its rows, what has another type is passed over,
/// unless a student's score would be wrong without it.
void read_meta(const Field& fields, StoredRow& row) {
  const auto text = [&](const char* key) { return fields[key].is_text() ? fields[key].text() : ""; };
  const auto flag = [&](const char* key) {
    return fields[key] && (fields[key].json() == true || fields[key].json() == 1);
  };
  Meta& meta = row.meta;
  if (fields["role"]) meta.role = text("role") == "student" ? Meta::Role::student : Meta::Role::teacher;
  if (fields["method"]) meta.method = as_text(fields["method"].json());
  if (fields["skip_reason"]) meta.skip_reason = as_text(fields["skip_reason"].json());
  if (fields["finish_reason"].is_text()) meta.hit_token_limit = text("finish_reason") == "length";
  if (fields["think_tags"]) meta.think_tags = flag("think_tags");
  if (fields["thinking"].is_text()) meta.think_tags = text("thinking") != "none";
  meta.truncated = flag("truncated");
  const auto has = [&](const char* key) { return fields[key] && (is_students(row) || fields[key].json().is_number()); };
  if (has("mem_len")) meta.mem_len = fields["mem_len"].integer(0);
  if (has("kept_per_head")) meta.kept_per_head = fields["kept_per_head"].number();
  if (has("cache_bytes")) meta.cache_bytes = std::llround(fields["cache_bytes"].number());
  if (fields["row"]) row.number = fields["row"].json();
  if (fields["settings"].is_object()) row.settings = fields["settings"].json();
  if (row.is_foreign) {
    if (fields["settings"]) return;
    for (const char* const key : {"model", "press"}) {
      if (fields[key].is_text()) row.settings[key] = text(key);
    }
    if (flag("compress_prompt_kv")) row.settings["compress_prompt_kv"] = true;
    return;
  }
  const auto count = [&](const char* key) { return fields[key] ? fields[key].integer(0) : 0; };
  meta.prompt_tokens = count("prompt_tokens");
  meta.think_tokens = count("think_tokens");
  meta.generated_tokens = count("generated_tokens");
  meta.batch_size = count("batch_size");
  row.rank = {count("rank"), count("world_size")};
  row.total_rows = count("total_rows");
  row.source_digest = text("source_digest");
  row.is_unverified = flag("unverified");
  row.earlier_quantizer = flag("earlier_quantizer");
}

/// The mode, the prompt, the problem's fields and its reference.
void read_problem(const Record& record, const std::filesystem::path& file, const std::string& mode, StoredRow& row) {
  const Field meta = Field(record.fields, record.place)["meta"];
  std::optional<Record> problem = find_problem(record);
  const bool keeps_prompt = !row.is_foreign && (mode.empty() || mode == meta["mode"].text_or(""));
  row.mode = choose_mode(keeps_prompt ? meta["mode"].text() : mode, problem.value_or(record), file);
  if (problem && row.mode == "ruler" && row.is_foreign) adopt_path_task(*problem, file);
  if (keeps_prompt) {
    row.prompt = meta["prompt"].text_or("");
  } else if (problem) {
    row.prompt = make_prompt(row.mode, *problem);
  } else if (const size_t opening = row.teacher_text.find(think_open); opening != std::string::npos) {
    row.prompt = trim(std::string_view(row.teacher_text).substr(0, opening));
  }
  if (record.separator != '\0' && row.prompt.empty() && row.think.empty() && row.teacher_text.empty() &&
      row.student_text.empty())
    fail("{}: the row has no problem, no trace and no reply", record.place);
  if (!row.is_foreign) {
    row.input = meta["input"].json().dump();
  } else if (problem) {
    Json input = problem->fields;
    for (const char* const output : output_fields) input.erase(output);
    row.input = input.dump();
  }
  const Json answer = reference_answer("", record);
  if (!answer.is_null() && row.mode == "ruler") check_references(Field(answer, record.place + ", answer"));
  row.answer = answer_json(answer.is_null() && problem ? reference_answer(row.mode, *problem) : answer);
}

OrderedJson meta_fields(const Meta& meta) {
  OrderedJson fields = OrderedJson::object();
  const bool is_student = meta.role == Meta::Role::student;
  if (meta.role != Meta::Role::unknown) fields["role"] = is_student ? "student" : "teacher";
  if (!meta.method.empty()) fields.update({{"method", meta.method}, {"mem_len", meta.mem_len}});
  if (!meta.skip_reason.empty()) {
    fields.update({{"generated_tokens", 0}, {"finish_reason", "skipped"}, {"skip_reason", meta.skip_reason}});
    return fields;
  }
  fields.update({{"prompt_tokens", meta.prompt_tokens},
                 {"think_tokens", meta.think_tokens},
                 {"generated_tokens", meta.generated_tokens},
                 {"kept_per_head", meta.kept_per_head},
                 {"cache_bytes", meta.cache_bytes},
                 {"batch_size", meta.batch_size}});
  if (meta.hit_token_limit) fields["finish_reason"] = *meta.hit_token_limit ? "length" : "stop";
  if (meta.think_tags) fields["think_tags"] = *meta.think_tags;
  if (is_student) return fields;
  if (meta.think_tags) fields["thinking"] = !*meta.think_tags ? "none" : meta.truncated ? "cut_off" : "finished";
  fields["truncated"] = meta.truncated;
  return fields;
}

}  // namespace

bool is_students(const Row& row) {
  if (row.meta.role != Meta::Role::unknown) return row.meta.role == Meta::Role::student;
  return !row.meta.method.empty() || !row.student_text.empty();
}

std::optional<bool> had_think_tags(const Row& row) {
  const auto has_tag = [](const std::string& text) { return thinking_after(text) != PromptThinking::unmentioned; };
  return !row.meta.think_tags && (has_tag(row.think) || has_tag(row.teacher_text)) ? true : row.meta.think_tags;
}

OrderedJson line_of(const Row& row) {
  OrderedJson meta{{"format_version", format_version}, {"row", row.index}, {"mode", row.mode}};
  meta.update(meta_fields(row.meta));
  meta.update({{"prompt", row.prompt}, {"input", OrderedJson::parse(row.input)}});
  return {{"think", row.think},
          {"teacher_text", row.teacher_text},
          {"student_text", row.student_text},
          {"answer", OrderedJson::parse(row.answer)},
          {"meta", meta}};
}

StoredRow read_row(Record record, const std::filesystem::path& file, const std::string& mode) {
  restore_outputs(record);
  if (!record.fields["meta"].is_object()) record.fields["meta"] = Json::object();
  const Field fields(record.fields, record.place);
  const Field version = fields["meta"]["format_version"];
  if (version && version.integer(1) > format_version) version.refuse("is newer than this kvpress");
  upgrade_row(record);
  StoredRow row{{.place = record.place,
                 .think = fields["think"].text(),
                 .teacher_text = fields["teacher_text"].text_or(""),
                 .student_text = fields["student_text"].text_or("")}};
  row.is_foreign = !version;
  read_meta(fields["meta"], row);
  row.index = row.number.is_number_unsigned() ? fields["meta"]["row"].integer(0) : -1;
  read_problem(record, file, mode, row);
  return row;
}

bool is_empty_among(const std::filesystem::path& file, size_t files) {
  std::error_code error;
  return files > 1 && is_regular_file(file, error) && is_empty(file, error);
}

std::vector<StoredRow> read_rows(std::span<const std::filesystem::path> files, const std::string& mode,
                                 const std::string& encoding) {
  std::vector<StoredRow> rows;
  std::set<int64_t> indices;
  std::set<std::filesystem::path> seen;
  for (const std::filesystem::path& file : files) {
    if (is_empty_among(file, files.size()) || !seen.insert(absolute(file).lexically_normal()).second) continue;
    for (Record& record : read_records(file, encoding))
      indices.insert(rows.emplace_back(read_row(std::move(record), file, mode)).index);
  }
  if (rows.empty()) fail("the files have no rows");
  if (indices.size() == rows.size() && !indices.contains(-1)) {
    std::ranges::sort(rows, {}, &Row::index);
  } else {
    for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i].index = i;
  }
  return rows;
}

}  // namespace kvpress::detail

namespace kvpress::reasoning {

std::string Row::json() const { return detail::dump(detail::line_of(*this)); }

std::vector<Row> read_traces(std::span<const std::filesystem::path> files, const std::string& mode,
                             const std::string& encoding) {
  std::vector<detail::StoredRow> rows = detail::read_rows(files, mode, encoding);
  return {std::move_iterator(rows.begin()), std::move_iterator(rows.end())};
}

}  // namespace kvpress::reasoning
