#include "data/doubts.hpp"

#include "core/fail.hpp"
#include "data/decimal_marks.hpp"
#include "data/layouts.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

std::optional<Doubt> comma_doubt(const AnsweredRecord& answered) {
  const Record& record = *answered.record;
  Doubt doubt{.other_references = answered.references};
  for (std::string& reference : doubt.other_references) {
    std::string decimal = as_decimal(reference);
    // A choice's text or a piece of the context is meant as it is written.
    if (decimal.empty() || !choices_of(record).empty()) continue;
    if (const Field context = record.find({"context", "input"});
        context.is_text() && contains(context.text(), reference))
      continue;
    doubt.message = fmt::format("{}: the answer {:?} may be one number or two; write {:?} for one, or {:?} for two",
                                record.place, reference, decimal, replace_all(reference, ",", ", "));
    reference = std::move(decimal);
  }
  return doubt.message.empty() ? std::nullopt : std::optional(std::move(doubt));
}

std::optional<Doubt> task_doubt(const Record& record) {
  if (!needs_task(record)) return std::nullopt;
  return Doubt{.message = record.place +
                          R"(: the row has several outputs but no task to say if all are required. Add "task": "all" )"
                          R"(if they are, or "task": "qa" if any will do; or name the file or its folder after )"
                          "RULER's task, as in qa_1 or niah_multivalue",
               .other_task = "qa"};
}

}  // namespace

std::vector<Doubt> doubts_in(std::span<const AnsweredRecord> answered) {
  const bool commas_are_clear = std::ranges::any_of(answered, [](const AnsweredRecord& one) {
    return std::ranges::any_of(one.references, rules_out_decimal_commas);
  });
  std::vector<Doubt> doubts;
  for (size_t i = 0; i < answered.size(); ++i) {
    std::optional<Doubt> doubt = task_doubt(*answered[i].record);
    if (!doubt && !commas_are_clear) doubt = comma_doubt(answered[i]);
    if (doubt) doubts.emplace_back(std::move(*doubt)).record = i;
  }
  return doubts;
}

void refuse_doubts(std::span<const AnsweredRecord> answered) {
  if (const std::vector<Doubt> doubts = doubts_in(answered); !doubts.empty()) fail("{}", doubts.front().message);
}

}  // namespace kvpress::detail
