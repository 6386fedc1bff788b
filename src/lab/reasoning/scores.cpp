#include "reasoning/scores.hpp"

#include "core/fail.hpp"
#include "data/layouts.hpp"
#include "reasoning/problems.hpp"
#include "store/stored_specs.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {
namespace {

std::string_view without_prompt(std::string_view name) {
  if (name.ends_with(Score::with_prompt)) name.remove_suffix(Score::with_prompt.size());
  return name;
}

std::string with_label(const std::string& name, const Score& score) {
  return score.distinction.empty() ? name : fmt::format("{} ({})", name, score.label());
}

void add_names(Score& score, const Registry& registry) {
  const std::string_view method = without_prompt(score.method);
  score.name = score.method;
  score.budget = method == "full" || method == "no_trace" ? 0 : score.mem_len;
  try {
    const Field press = Field(score.settings, "settings")["press"];
    if (const TypedSpec typed = as_typed(score.is_student ? "none" : press.text_or("none"), registry); typed.budget) {
      score.name = "teacher under " + typed.press;
      score.budget = *typed.budget;
    }
  } catch (const InputError&) {
    score.name = score.method;  // Another tool's name for a press stays as it is.
  }
  score.title = with_label(score.budget > 0 ? fmt::format("{} at {}", score.name, score.budget) : score.name, score);
}

/// The part of a row's reply that is graded.
std::string response_of(const StoredRow& row) {
  if (is_students(row)) return split_reply(row.student_text, PromptThinking::closed).answer;
  if (row.teacher_text.empty() && had_think_tags(row) == false) return row.think;
  // Other tools keep the thinking in teacher_text.
  return row.is_foreign ? split_reply(row.teacher_text, PromptThinking::unmentioned).answer : row.teacher_text;
}

/// A reply is undecided if the row's `other_reading`, which may be null, gives it another grade.
Outcome outcome_of(const StoredRow& row, const reasoning::Row* other_reading) {
  const std::string response = response_of(row);
  const std::optional<Verdict> judged = judge(row, response);
  const Verdict verdict = judged.value_or(Verdict());
  const bool is_in_doubt =
      judged && other_reading != nullptr && judge(*other_reading, response).value_or(Verdict()).grade != verdict.grade;
  // A row that comes without its problem shares nothing with others.
  const std::string problem = row.prompt.empty() ? std::to_string(row.index) : row.prompt + row.answer;
  Item item{.index = row.index,
            .title = fmt::format("Row {}", row.index),
            .question = row.prompt,
            .trace = is_students(row) ? row.think : "",
            .reference = verdict.reference,
            .cluster = judged ? cluster_of(input_of(row), problem) : 0};
  return {.item = std::make_shared<Item>(std::move(item)),
          .text = response,
          .hit_token_limit = row.meta.hit_token_limit,
          .is_skipped = !row.meta.skip_reason.empty(),
          .is_unverified = row.is_unverified,
          .is_graded = judged.has_value(),
          .score = is_in_doubt ? 0 : verdict.grade,
          .extracted = verdict.extracted,
          .is_undecided = is_in_doubt || verdict.is_undecided,
          .cache_bytes = row.meta.cache_bytes,
          .kept_per_head = row.meta.kept_per_head};
}

void add_outcomes(Score& score, std::span<const std::filesystem::path> files, const Notify& warn) {
  const std::map<size_t, reasoning::Row> readings = settle_references(score.rows, warn);
  for (size_t i = 0; i < score.rows.size(); ++i)
    score.outcomes.push_back(outcome_of(score.rows[i], readings.contains(i) ? &readings.at(i) : nullptr));

  const std::string name = with_label(
      score.mem_len > 0 ? fmt::format("{} at mem_len {}", score.method, score.mem_len) : score.method, score);
  if (const std::string gaps = missing_rows(score.rows, files); !gaps.empty()) warn(name + ": " + gaps);
  if (const int64_t skipped = score.count(&Outcome::is_skipped); skipped > 0) {
    warn(fmt::format("{}: {} of {} rows were not answered, as they were too long for the model; they count as wrong",
                     name, skipped, score.rows.size()));
  }
  if (!has_official_grader(score.mode) && score.count(&Outcome::is_graded) < std::ssize(score.rows))
    warn("some rows have no reference answer, and are not graded");
}

/// A teacher's press goes by any part of its name, which is long.
bool is_named(const Score& score, const std::string& baseline) {
  const std::string_view name = without_prompt(score.name);
  if (baseline.empty()) return name == "full" || name == "teacher";
  if (name == baseline || score.name == baseline) return true;
  return !score.is_student && baseline != "teacher" && name.find(baseline) != std::string::npos;
}

/// By their weights where both runs recorded those.
bool have_same_model(const Score& one, const Score& other) {
  const Json::json_pointer weights("/digests/weights");
  if (!one.settings.contains(weights) || !other.settings.contains(weights)) return one.model() == other.model();
  return one.settings.at(weights) == other.settings.at(weights);
}

/// Null if there is none, or if it is unclear which.
const Score* baseline_of(const Score& own, std::span<const Score> all, const std::string& name) {
  std::vector<const Score*> candidates;
  for (const Score& other : all) {
    const bool is_peer = other.mode == own.mode && other.is_student == own.is_student;
    const bool fits_budget = other.budget == 0 || other.budget == own.budget;
    const bool fits_model = !name.empty() || have_same_model(other, own);
    if (is_peer && fits_budget && fits_model && is_named(other, name)) candidates.push_back(&other);
  }
  const auto prefer = [&](const auto& holds) {
    if (std::ranges::any_of(candidates, holds)) std::erase_if(candidates, std::not_fn(holds));
  };
  prefer([&](const Score* other) { return other->label() == own.label(); });
  prefer([&](const Score* other) { return have_same_model(*other, own); });
  prefer([&](const Score* other) {
    return other->name.ends_with(Score::with_prompt) == own.name.ends_with(Score::with_prompt);
  });
  const auto is_like_first = [&](const Score* other) { return other->title == candidates[0]->title; };
  const bool is_clear = !candidates.empty() && std::ranges::all_of(candidates, is_like_first);
  return is_clear && std::ranges::count(candidates, &own) == 0 ? candidates[0] : nullptr;
}

}  // namespace

void grade_scoreboard(Scoreboard& board, const std::string& baseline, const Registry& registry, const Notify& warn) {
  std::vector<Score>& scores = board.scores;
  for (Score& score : scores) add_names(score, registry);
  if (!baseline.empty() && std::ranges::none_of(scores, [&](const Score& score) { return is_named(score, baseline); }))
    fail("the files have no rows of the baseline {}", baseline);
  for (Score& score : scores) add_outcomes(score, board.files, warn);
  for (Score& score : scores) {
    const Score* const other = baseline_of(score, scores, baseline);
    if (other != nullptr) score.change = score.score_change(*other);
    if (score.change.pairs > 0) score.baseline = other->title;
  }
}

}  // namespace kvpress::detail
