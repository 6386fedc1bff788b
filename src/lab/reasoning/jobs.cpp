#include "reasoning/jobs.hpp"

#include <kvpress/press/scorer_press.hpp>

#include "press/traits.hpp"
#include "reasoning/lesson_file.hpp"
#include "reasoning/problems.hpp"
#include "store/digests.hpp"
#include "store/inputs.hpp"
#include "store/run_settings.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Row;

/// One of the methods of a job.
struct JobMethod {
  AnyPress* press;       ///< The job binds it to the model.
  OrderedJson settings;  ///< Those that only its role has
};

OrderedJson shared_settings(const Job& job, const CompressOptions& cache, const GenerateOptions& generate) {
  OrderedJson settings = job.setup.settings(cache);
  settings.update({{"mode", job.mode},
                   {"encoding", job.encoding},
                   {"decode_tokens", generate.max_new_tokens},
                   {"temperature", generate.temperature},
                   {"top_p", generate.top_p},
                   {"top_k", generate.top_k},
                   {"repetition_penalty", generate.repetition_penalty},
                   {"seed", generate.seed}});
  return settings;
}

/// Whether the press would choose other entries if it saw the protected prompt too, as it did for older rows.
bool depends_on_protection(const Json& settings, const AnyPress& press) {
  const bool protects = settings.value("keep_prompt", false) || !settings.value("compress_prompt_kv", true);
  const auto* const scorer = dynamic_cast<const Scorer*>(press.get());
  return protects && press && (scorer == nullptr || !scorer->scores_any_sequence());
}

void run_job(Job& job, std::span<const Row> rows, std::span<const JobMethod> methods, const CompressOptions& cache,
             const GenerateOptions& generate, const Driver& driver,
             const std::function<void(const Pipeline&, Lessons)>& work) {
  generate.validate();
  const std::filesystem::path output = rank_path(job.out, job.setup.rank.rank);
  Inputs().add(job.data).check_output(output);
  LessonFile file(job.out, job.setup.rank);
  if (!file.stored().empty()) job.setup.resume(file.stored().front().settings, file.stored().front().place);

  PressFiles files(job.setup.plugins);
  std::vector<Json> settings;
  for (const JobMethod& method : methods) {
    Json& own = settings.emplace_back(as_stored(shared_settings(job, cache, generate)));
    own.update(as_stored(method.settings));
    own.update(as_stored(files.named_by(*method.press)));
  }
  // An output that cannot be continued is refused before the model loads, unless the model's files are the reason.
  file.resume(settings, rows);
  const auto has_any = [&](bool StoredRow::* mark) {
    return std::ranges::any_of(file.stored(),
                               [&](const StoredRow& row) { return row.*mark && row.rank.rank == job.setup.rank.rank; });
  };
  if (has_any(&StoredRow::is_unverified)) driver.warn(unverified_warning(output));
  if (has_any(&StoredRow::earlier_quantizer))
    driver.warn(output.string() + " has rows from an earlier quantizer, which lost more than today's does");

  const Pipeline pipeline =
      driver.load_pipeline().with_control_tokens_as_text(job.setup.prompts.control_tokens_as_text);
  const Json digests = model_digests(pipeline, ChatOptions{.enable_thinking = true});
  for (size_t i = 0; i < methods.size(); ++i) {
    AnyPress& press = *methods[i].press;
    press = driver.bind(press, pipeline.model());
    settings[i].update(as_stored(files.settings_of(press, *pipeline.model().info())));
    settings[i]["digests"].update(digests);
    if (depends_on_protection(settings[i], press)) settings[i]["digests"]["protection"] = "span";
    if (press && revision_of(*press) > 0) settings[i]["digests"]["press's revision"] = revision_of(*press);
  }
  std::vector<Lesson> pending = file.resume(std::move(settings), rows);
  if (pending.empty()) return driver.note(output.string() + " is complete");

  job.setup.note_resumed(output, driver.note);
  const CountedProgress progress = driver.begin_work(output.filename().string());
  const int64_t total = std::ssize(pending);
  int64_t done = 0;
  const auto write = [&](size_t method, const Row& row, std::span<const std::string> warnings) {
    file.write(method, row);
    std::ranges::for_each(warnings, driver.warn);
    progress(++done, total);
  };
  work(pipeline, {std::move(pending), total == std::ssize(rows) * std::ssize(methods), write});
}

}  // namespace

void run_teacher_job(Job job, reasoning::TeacherOptions options, const Driver& driver) {
  const std::string data = job.data.at(0);
  const std::vector<Row> problems =
      problems_of(read_records(data, job.encoding), data, job.mode, Store::has_lines(job.out, Store::Layout::by_rank));
  JobMethod method{&options.press, {{"role", "teacher"}, {"data", data}, {"press", options.press.spec()}}};
  if (options.keep_prompt) method.settings["keep_prompt"] = true;
  run_job(job, problems, {&method, 1}, options.cache, options.generate, driver,
          [&](const Pipeline& pipeline, Lessons lessons) { teach(pipeline, std::move(lessons), options); });
}

void run_student_job(Job job, std::vector<reasoning::Method> methods, const reasoning::StudentOptions& options,
                     const Driver& driver) {
  const std::vector<std::filesystem::path> files(job.data.begin(), job.data.end());
  std::vector<StoredRow> stored = read_rows(files, job.mode, job.encoding);
  if (const auto bare = std::ranges::find(stored, "", &Row::prompt); bare != stored.end())
    driver.warn(bare->place + " has no problem or prompt; the student sees only the trace of such rows");
  if (const std::string gaps = missing_rows(stored, files); !gaps.empty())
    driver.warn("of the teacher's output, " + gaps);
  const std::vector<Row> traces(std::move_iterator(stored.begin()), std::move_iterator(stored.end()));

  std::vector<JobMethod> described;
  for (reasoning::Method& method : methods) {
    described.push_back({&method.press,
                         {{"role", "student"},
                          {"data", job.data},
                          {"method", method.name},
                          {"press", method.press.spec()},
                          {"mem_len", method.mem_len},
                          {"compress_prompt_kv", options.compress_prompt_kv}}});
  }
  run_job(job, traces, described, options.cache, options.generate, driver,
          [&](const Pipeline& pipeline, Lessons lessons) { study(pipeline, std::move(lessons), methods, options); });
}

}  // namespace kvpress::detail
