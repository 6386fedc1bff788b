#include "reasoning/lessons.hpp"

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "store/driver.hpp"

namespace kvpress::detail {

Lessons Lessons::of(std::span<const reasoning::Row> rows, const reasoning::RowSink& sink) {
  Lessons lessons{.sink = [sink](size_t /*method*/, const reasoning::Row& row, auto warnings) { sink(row, warnings); }};
  for (const reasoning::Row& row : rows) lessons.list.push_back({&row});
  return lessons;
}

void Lessons::give(const Model& model, const Role& role, const GenerateOptions& options, int64_t batch_size) {
  options.validate();
  for (Lesson& lesson : list) lesson.meta.skip_reason = role.prepare(lesson);
  const auto skipped =
      std::ranges::stable_partition(list, [](const Lesson& own) { return own.meta.skip_reason.empty(); });
  if (is_whole_job && !list.empty() && skipped.size() == list.size())
    fail("{}: {}", list[0].row->place, list[0].meta.skip_reason);
  const auto row_of = [](const Lesson& lesson) {
    reasoning::Row row = *lesson.row;
    row.student_text.clear();
    row.meta = lesson.meta;
    return row;
  };
  for (const Lesson& lesson : skipped) {
    sink(lesson.method, row_of(lesson),
         std::array{fmt::format("{}: {}, so it is not answered", lesson.row->place, lesson.meta.skip_reason)});
  }
  const auto start = [&](size_t i) {
    GenerateOptions seeded = options;
    seeded.seed = mix(options.seed, list[i].row->index);
    return role.start(list[i], seeded);
  };
  generate_each(model, list.size() - skipped.size(), batch_size, start, [&](int64_t i, const Generation& reply) {
    reasoning::Row row = row_of(list[i]);
    row.meta.hit_token_limit = !reply.stopped;
    row.meta.generated_tokens = std::ssize(reply.tokens);
    row.meta.batch_size = batch_size;
    role.finish(reply, row);
    sink(list[i].method, row, reply.session.warnings());
  });
}

std::string length_obstacle(const Model& model, int64_t tokens) {
  const int64_t limit = model.info()->max_positions;
  return tokens <= limit ? ""
                         : fmt::format("the row has {} tokens, but the model's maximum length is {}", tokens, limit);
}

void record_cache(reasoning::Meta& meta, const Session& session) {
  meta.kept_per_head = session.stats().entries_per_head();
  meta.cache_bytes = session.stats().bytes;
}

}  // namespace kvpress::detail
