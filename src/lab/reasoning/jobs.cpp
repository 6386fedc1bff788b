#include "reasoning/jobs.hpp"

#include <kvpress/press/scorer_press.hpp>

#include "reasoning/lesson_file.hpp"
#include "reasoning/meta.hpp"
#include "reasoning/prompts.hpp"
#include "store/digests.hpp"
#include "store/inputs.hpp"
#include "store/journal.hpp"
#include "store/run_settings.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Row;

using RoleWork = std::function<void(const Pipeline&, std::span<const Lesson>, const LessonSink&, Portion)>;

/// With invalid UTF-8, as in a file's name, replaced.
Json as_stored(const OrderedJson& settings) { return Json::parse(dump(settings)); }

void warn_of_earlier_rows(const std::filesystem::path& output, const std::string& cache_type, const Notify& warn) {
  bool is_unverified = false;
  bool has_no_digests = false;
  for (const Record& line : Journal::read(output)) {
    const Field meta = Field(line.fields, line.place)["meta"];
    is_unverified = is_unverified || is_unverified_row(meta);
    has_no_digests = has_no_digests || !meta["settings"]["digests"];
  }
  if (is_unverified) warn(unverified_warning(output));
  if (has_no_digests && cache_type != "auto" && !float_type_named(cache_type))
    warn(output.string() + " has rows from an earlier quantizer, which lost more than today's does");
}

/// All ranks go by the first that has a row.
std::optional<Record> first_stored_row(const RankJob& job) {
  for (int64_t rank = 0; rank < job.rank.world_size; ++rank) {
    const std::filesystem::path file = rank_path(job.out, rank);
    std::vector<Record> lines = is_regular_file(file) ? Journal::read(file) : std::vector<Record>();
    if (!lines.empty()) return std::move(lines.front());
  }
  return std::nullopt;
}

RankJob resumed_job(RankJob job) {
  if (const std::optional<Record> row = first_stored_row(job))
    job.setup.resume(row->fields.value(Json::json_pointer("/meta/settings"), Json()), row->place);
  return job;
}

/// Those that the teacher and the student share. See run_settings.hpp.
OrderedJson job_settings(const RankJob& job, const CompressOptions& cache, const GenerateOptions& generate) {
  OrderedJson settings{
      {"model", job.setup.model}, {"mode", job.mode}, {"encoding", job.encoding}, {"dtype", job.setup.dtype}};
  if (!job.setup.weights.empty()) settings["weights"] = job.setup.weights;
  settings.update(cache_settings(cache));
  settings.update({{"decode_tokens", generate.max_new_tokens},
                   {"temperature", generate.temperature},
                   {"top_p", generate.top_p},
                   {"top_k", generate.top_k},
                   {"repetition_penalty", generate.repetition_penalty},
                   {"seed", generate.seed}});
  settings.update(prompt_settings(job.setup.prompts));
  return settings;
}

/// Whether the press would choose other entries if it saw the protected prompt too, as it did for older rows.
bool depends_on_protection(const Json& settings, const AnyPress& press) {
  const bool protects = settings.value("keep_prompt", false) || !settings.value("compress_prompt_kv", true);
  const auto* const scorer = dynamic_cast<const Scorer*>(press.get());
  return protects && press && (scorer == nullptr || !scorer->scores_any_sequence());
}

/// `settings` and `presses` are those of each method. This binds the presses to the model.
void run_job(const RankJob& job, const Inputs& inputs, std::span<const Row> rows, std::vector<Json> settings,
             std::span<AnyPress* const> presses, const Driver& driver, const RoleWork& work) {
  const std::filesystem::path output = rank_path(job.out, job.rank.rank);
  inputs.check_output(output);
  PressFiles files(job.setup.plugins);
  for (size_t i = 0; i < settings.size(); ++i) settings[i].update(as_stored(files.named_by(*presses[i])));
  // An output that cannot be continued is refused before the model loads, unless the model's files are the reason.
  warn_of_earlier_rows(LessonFile(job.out, job.rank, settings, rows).path(), settings[0].at("cache_dtype"),
                       driver.warn);

  const Pipeline pipeline =
      driver.load_pipeline().with_control_tokens_as_text(job.setup.prompts.control_tokens_as_text);
  const Json digests = model_digests(pipeline, ChatOptions{.enable_thinking = true});
  for (size_t i = 0; i < settings.size(); ++i) {
    *presses[i] = driver.bind(*presses[i], pipeline.model());
    settings[i].update(as_stored(files.settings_of(*presses[i], *pipeline.model().info())));
    settings[i]["digests"].update(digests);
    if (depends_on_protection(settings[i], *presses[i])) settings[i]["digests"]["protection"] = "span";
  }
  LessonFile file(job.out, job.rank, settings, rows);
  if (file.pending().empty()) return driver.note(output.string() + " is complete");

  job.setup.note_resumed(output, driver.note);
  const CountedProgress progress = driver.begin_work(output.filename().string());
  int64_t done = 0;
  const auto write = [&](size_t method, const Row& row, std::span<const std::string> warnings) {
    file.write(method, row);
    std::ranges::for_each(warnings, driver.warn);
    progress(++done, std::ssize(file.pending()));
  };
  const bool is_whole = file.pending().size() == rows.size() * settings.size();
  work(pipeline, file.pending(), write, is_whole ? Portion::whole_job : Portion::part);
}

}  // namespace

std::vector<Row> read_job_problems(const RankJob& job, const std::string& data) {
  return problems_of(read_records(data, job.encoding), data, job.mode, first_stored_row(job).has_value());
}

void run_teacher_job(const RankJob& asked, const std::string& data, std::span<const Row> problems,
                     reasoning::TeacherOptions options, const Driver& driver) {
  options.generate.validate();
  const RankJob job = resumed_job(asked);
  OrderedJson settings{{"role", "teacher"}, {"data", data}, {"press", options.press.spec()}};
  if (options.keep_prompt) settings["keep_prompt"] = true;
  settings.update(job_settings(job, options.cache, options.generate));
  run_job(job, Inputs().add(data), problems, std::vector(1, as_stored(settings)), std::array{&options.press}, driver,
          [&](const Pipeline& pipeline, std::span<const Lesson> pending, const LessonSink& sink, Portion portion) {
            teach(pipeline, pending, options, sink, portion);
          });
}

std::vector<Row> read_teacher_output(std::span<const std::string> data, const std::string& mode,
                                     const std::string& encoding, const Notify& warn) {
  const std::vector<std::filesystem::path> files(data.begin(), data.end());
  std::vector<Row> traces = reasoning::read_traces(files, mode, encoding);
  if (const auto bare = std::ranges::find(traces, "", &Row::prompt); bare != traces.end())
    warn(bare->place + " has no problem or prompt; the student sees only the trace of such rows");
  RankCoverage coverage(files);
  for (const Row& trace : traces) {
    const Json meta = Json::parse(trace.meta);
    coverage.add(Field(meta, trace.place));
  }
  if (const std::string gaps = coverage.gaps(); !gaps.empty()) warn("of the teacher's output, " + gaps);
  return traces;
}

void run_student_job(const RankJob& asked, const std::vector<std::string>& data, std::span<const Row> traces,
                     std::vector<reasoning::Method> methods, const reasoning::StudentOptions& options,
                     const Driver& driver) {
  options.generate.validate();
  const RankJob job = resumed_job(asked);
  std::vector<Json> settings;
  std::vector<AnyPress*> presses;
  for (reasoning::Method& method : methods) {
    presses.push_back(&method.press);
    OrderedJson own{{"role", "student"},         {"data", data},
                    {"method", method.name},     {"press", method.press.spec()},
                    {"mem_len", method.mem_len}, {"compress_prompt_kv", options.compress_prompt_kv}};
    own.update(job_settings(job, options.cache, options.generate));
    settings.push_back(as_stored(own));
  }
  run_job(job, Inputs().add(data), traces, std::move(settings), presses, driver,
          [&](const Pipeline& pipeline, std::span<const Lesson> pending, const LessonSink& sink, Portion portion) {
            study(pipeline, pending, methods, options, sink, portion);
          });
}

}  // namespace kvpress::detail
