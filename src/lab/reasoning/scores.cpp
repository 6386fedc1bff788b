#include "reasoning/scores.hpp"

#include <fmt/format.h>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "data/layouts.hpp"
#include "store/stored_specs.hpp"

namespace kvpress::detail {
namespace {

/// For messages.
std::string title_of(const ScoreGroup& group) {
  std::string name = group.method;
  if (group.mem_len > 0) name += fmt::format(" at mem_len {}", group.mem_len);
  return group.distinction.empty() ? name : fmt::format("{} ({})", name, group.label());
}

void warn_of_doubts(const ScoreGroup& group, const Notify& warn) {
  if (const std::string gaps = group.coverage.gaps(); !gaps.empty()) warn(title_of(group) + ": " + gaps);
  if (group.unanswered > 0) {
    warn(fmt::format("{}: {} of {} rows were not answered, as they were too long for the model; they count as wrong",
                     title_of(group), group.unanswered, group.responses.size()));
  }
  for (const std::string& warning : group.doubts.warnings) warn(warning);
}

/// Under a name that is not among `names_taken`, to which it is added.
std::filesystem::path write_input(const GraderInput& input, const ScoreGroup& group,
                                  const std::filesystem::path& folder, std::set<std::string>& names_taken) {
  std::string name = fmt::format("{}.{}.{}", group.mode, group.method.substr(0, 100), group.mem_len);
  if (!group.distinction.empty()) name += "." + group.label().substr(0, 60);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '_');
  while (!names_taken.insert(name).second) name += '_';
  std::filesystem::path file = folder / (name + input.suffix);
  write_atomically(file, input.text);
  return file;
}

std::string_view without_prompt(std::string_view name) {
  if (name.ends_with(ScoreGroup::with_prompt)) name.remove_suffix(ScoreGroup::with_prompt.size());
  return name;
}

void add_name_and_budget(GroupScore& score, const Registry& registry) {
  const ScoreGroup& group = *score.group;
  score.name = group.method;
  const std::string_view method = without_prompt(group.method);
  score.budget = method == "full" || method == "no_trace" ? 0 : group.mem_len;
  const Field press = Field(group.settings, "settings")["press"];
  if (group.is_student || press.text_or("none") == "none") return;
  try {
    const TypedSpec typed = as_typed(press.text(), registry);
    if (!typed.budget) return;
    score.name = "teacher under " + typed.press;
    score.budget = *typed.budget;
  } catch (const InputError&) {
    return;  // Another tool's name for a press stays as it is.
  }
}

/// A row that comes without its problem shares nothing with others.
size_t cluster_of_row(const reasoning::Row& row) {
  const Json input = Json::parse(row.input);
  return cluster_of({input.is_object() ? input : Json::object(), row.place},
                    row.prompt.empty() ? std::to_string(row.index) : row.prompt + row.answer);
}

std::optional<Verdict> verdict_on(const ScoreGroup& group, size_t place) {
  const auto& [row, response] = group.responses[place];
  std::optional<Verdict> verdict = judge(row, response);
  const auto other = group.doubts.other_readings.find(place);
  if (!verdict || other == group.doubts.other_readings.end()) return verdict;
  if (judge(other->second, response).value_or(Verdict()).grade != verdict->grade) {
    verdict->grade = 0;
    verdict->is_undecided = true;
  }
  return verdict;
}

GroupScore graded(const ScoreGroup& group, const Registry& registry) {
  GroupScore score{.group = &group};
  add_name_and_budget(score, registry);
  std::vector<double> grades;
  std::vector<size_t> clusters;
  for (size_t i = 0; i < group.responses.size(); ++i) {
    const std::optional<Verdict>& verdict = score.verdicts.emplace_back(verdict_on(group, i));
    if (!verdict) continue;
    grades.push_back(verdict->grade);
    clusters.push_back(cluster_of_row(group.responses[i].first));
    score.undecided += verdict->is_undecided ? 1 : 0;
  }
  score.graded = grades.size();
  score.accuracy = score_interval(grades, clusters);
  return score;
}

/// A teacher's press goes by any part of its name, which is long.
bool is_named(const GroupScore& score, const std::string& baseline) {
  const std::string_view name = without_prompt(score.name);
  if (baseline.empty()) return name == "full" || name == "teacher";
  if (name == baseline || score.name == baseline) return true;
  return !score.group->is_student && baseline != "teacher" && name.find(baseline) != std::string::npos;
}

/// By their weights where both runs recorded those.
bool have_same_model(const ScoreGroup& one, const ScoreGroup& other) {
  const Json::json_pointer weights("/digests/weights");
  if (!one.settings.contains(weights) || !other.settings.contains(weights)) return one.model == other.model;
  return one.settings.at(weights) == other.settings.at(weights);
}

/// Null if there is none, or if it is unclear which.
const GroupScore* baseline_of(const GroupScore& own, std::span<const GroupScore> all, const std::string& name) {
  std::vector<const GroupScore*> candidates;
  for (const GroupScore& other : all) {
    const bool is_peer = other.group->mode == own.group->mode && other.group->is_student == own.group->is_student;
    const bool fits_budget = other.budget == 0 || other.budget == own.budget;
    const bool fits_model = !name.empty() || have_same_model(*other.group, *own.group);
    if (is_peer && fits_budget && fits_model && is_named(other, name)) candidates.push_back(&other);
  }
  const auto prefer = [&](const auto& holds) {
    if (std::ranges::any_of(candidates, holds)) std::erase_if(candidates, std::not_fn(holds));
  };
  prefer([&](const GroupScore* other) { return other->group->label() == own.group->label(); });
  prefer([&](const GroupScore* other) { return have_same_model(*other->group, *own.group); });
  prefer([&](const GroupScore* other) {
    return other->name.ends_with(ScoreGroup::with_prompt) == own.name.ends_with(ScoreGroup::with_prompt);
  });
  const auto is_like_first = [&](const GroupScore* other) { return other->title() == candidates[0]->title(); };
  const bool is_clear = !candidates.empty() && std::ranges::all_of(candidates, is_like_first);
  return is_clear && std::ranges::count(candidates, &own) == 0 ? candidates[0] : nullptr;
}

std::map<RowKey, double> grades_by_row(const GroupScore& score) {
  std::map<RowKey, double> grades;
  for (size_t i = 0; i < score.verdicts.size(); ++i) {
    if (const std::optional<Verdict>& verdict = score.verdicts[i])
      grades[score.group->key_of(score.group->responses[i].first)] = verdict->grade;
  }
  return grades;
}

std::optional<GroupScore::Change> change_from(const GroupScore& baseline, const GroupScore& own) {
  const std::map<RowKey, double> others = grades_by_row(baseline);
  std::vector<double> grades;
  std::vector<double> partners;
  std::vector<size_t> clusters;
  for (size_t i = 0; i < own.verdicts.size(); ++i) {
    const std::optional<Verdict>& verdict = own.verdicts[i];
    const reasoning::Row& row = own.group->responses[i].first;
    const auto partner = others.find(own.group->key_of(row));
    if (!verdict || partner == others.end()) continue;
    grades.push_back(verdict->grade);
    partners.push_back(partner->second);
    clusters.push_back(cluster_of_row(row));
  }
  if (grades.empty()) return std::nullopt;
  return GroupScore::Change{baseline.title(), grades.size(), score_change_interval(grades, partners, clusters)};
}

}  // namespace

std::string GroupScore::title() const {
  const std::string own = budget > 0 ? fmt::format("{} at {}", name, budget) : name;
  return group->distinction.empty() ? own : fmt::format("{} ({})", own, group->label());
}

OrderedJson GroupScore::json() const {
  OrderedJson line{{"method", group->method},
                   {"mem_len", group->mem_len},
                   {"mode", group->mode},
                   {"model", group->model},
                   {"rows", group->responses.size()},
                   {"graded", graded},
                   {"undecided", undecided},
                   {"unverified", group->unverified},
                   {"unanswered", group->unanswered},
                   {"hit_token_limit", group->hit_token_limit},
                   {"accuracy", nullptr},
                   {"kept_per_head", group->kept_per_head},
                   {"cache_bytes", group->cache_bytes}};
  if (graded > 0)
    line.update({{"accuracy", accuracy.mean}, {"accuracy_low", accuracy.low}, {"accuracy_high", accuracy.high}});
  if (change) {
    line.update({{"baseline", change->baseline},
                 {"paired_rows", change->pairs},
                 {"accuracy_change", change->interval.mean},
                 {"accuracy_change_low", change->interval.low},
                 {"accuracy_change_high", change->interval.high}});
  }
  if (grader_input) line["grader_input"] = grader_input->string();
  line.update({{"differs_in", group->distinction}, {"settings", group->settings}});
  return line;
}

std::vector<GroupScore> score_groups(std::span<const ScoreGroup> groups, const ScoreOptions& options,
                                     const Registry& registry, const Notify& warn) {
  std::vector<GroupScore> scores;
  for (const ScoreGroup& group : groups) scores.push_back(graded(group, registry));
  const auto is_baseline = [&](const GroupScore& score) { return is_named(score, options.baseline); };
  if (!options.baseline.empty() && std::ranges::none_of(scores, is_baseline))
    fail("the files have no rows of the baseline {}", options.baseline);

  std::set<std::string> names_taken;
  for (GroupScore& score : scores) {
    const ScoreGroup& group = *score.group;
    warn_of_doubts(group, warn);
    if (const std::optional<GraderInput> input = grader_input(group)) {
      score.grader_input = write_input(*input, group, options.folder, names_taken);
    } else if (score.graded < group.responses.size()) {
      warn("some rows have no reference answer, and are not graded");
    }
    if (const GroupScore* const baseline = baseline_of(score, scores, options.baseline))
      score.change = change_from(*baseline, score);
  }
  return scores;
}

}  // namespace kvpress::detail
