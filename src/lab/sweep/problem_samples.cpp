#include "core/fail.hpp"
#include "data/layouts.hpp"
#include "reasoning/problems.hpp"
#include "sweep/samples.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t reasoning_tokens = 2048;

bool has_column(const Record& record, std::string_view name) {
  return std::ranges::any_of(record.fields.get_ref<const Json::object_t&>(),
                             [&](const auto& field) { return column_key(field.first) == name; });
}

}  // namespace

bool are_problems(std::span<const Record> records) {
  const auto has_context = [](const Record& row) { return has_column(row, "context") || has_column(row, "input"); };
  if (std::ranges::none_of(records, has_problem) || std::ranges::any_of(records, has_context)) return false;
  for (const char* const name : {"passage", "paragraph", "document", "article", "story", "text"}) {
    if (!has_column(records.front(), name)) continue;
    fail(R"({}: it has "{}" but no "context". Rename that field, or give --mode to solve the problems without it)",
         records.front().place, name);
  }
  return true;
}

std::vector<Sample> problem_samples(std::vector<reasoning::Row> problems) {
  std::vector<Sample> samples;
  for (reasoning::Row& row : problems) {
    if (has_official_grader(row.mode)) {
      fail("{}: only the official grader can judge {}; `kvpress teacher` and `kvpress score` write its input",
           row.place, row.mode);
    }
    if (!judge(row, "")) fail("{}: the answer is missing or empty, so the row cannot be scored", row.place);
    const Record record = input_of(row);
    Sample& sample =
        samples.emplace_back(Sample{.place = row.place,
                                    .task = row.mode,
                                    .context = std::make_shared<std::string>(row.prompt),
                                    .answers = as_texts(Json::parse(row.answer)),
                                    .max_new_tokens = max_new_tokens_of(record).value_or(reasoning_tokens)});
    if (row.mode == "medxpertqa") sample.matching.choices = choices_of(record);
    sample.cluster = cluster_of(record, row.prompt);
    sample.problem = std::make_shared<const reasoning::Row>(std::move(row));
  }
  return samples;
}

}  // namespace kvpress::detail
