#include "reasoning/roles.hpp"

#include "core/fail.hpp"

namespace kvpress::detail {

std::vector<Lesson> all_lessons(std::span<const reasoning::Row> rows) {
  std::vector<Lesson> lessons;
  lessons.reserve(rows.size());
  for (const reasoning::Row& row : rows) lessons.push_back({&row});
  return lessons;
}

std::string length_obstacle(const Model& model, size_t tokens) {
  const int64_t limit = model.info()->max_positions;
  if (static_cast<int64_t>(tokens) <= limit) return "";
  return fmt::format("the row has {} tokens, but the model's maximum length is {}", tokens, limit);
}

std::vector<Lesson> runnable_lessons(std::span<const Lesson> lessons,
                                     const std::function<std::string(const Lesson&)>& obstacle,
                                     std::span<const OrderedJson> metas, const LessonSink& sink, Portion portion) {
  std::vector<Lesson> runnable;
  std::vector<std::pair<Lesson, std::string>> skipped;
  for (const Lesson& lesson : lessons) {
    if (std::string reason = obstacle(lesson); reason.empty()) {
      runnable.push_back(lesson);
    } else {
      skipped.emplace_back(lesson, std::move(reason));
    }
  }
  if (portion == Portion::whole_job && runnable.empty() && !skipped.empty())
    fail("{}: {}", skipped[0].first.row->place, skipped[0].second);
  for (const auto& [lesson, reason] : skipped) {
    OrderedJson meta = metas[lesson.method];
    meta.update({{"generated_tokens", 0}, {"finish_reason", "skipped"}, {"skip_reason", reason}});
    reasoning::Row row = *lesson.row;
    row.student_text.clear();
    row.meta = dump(meta);
    sink(lesson.method, row, std::array{fmt::format("{}: {}, so it is not answered", row.place, reason)});
  }
  return runnable;
}

void generate_each(const Model& model, size_t count, int64_t batch_size,
                   const std::function<GenerationRequest(size_t)>& start,
                   const std::function<void(int64_t, Generation)>& done) {
  size_t next = 0;
  generate_batch(model, batch_size, [&] { return next < count ? std::optional(start(next++)) : std::nullopt; }, done);
}

}  // namespace kvpress::detail
