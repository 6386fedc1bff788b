#include "reasoning/jobs.hpp"

#include "reasoning/meta.hpp"
#include "reasoning/roles.hpp"
#include "runs/digests.hpp"
#include "runs/inputs.hpp"
#include "runs/journal.hpp"
#include "runs/run_settings.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Row;
using reasoning::RowFile;
using reasoning::RowSink;

using RoleWork = std::function<void(const Pipeline&, std::span<const Row>, const RowSink&, Portion)>;

bool lacks_digests(const std::filesystem::path& output) {
  return std::ranges::any_of(Journal::read(output), [](const Record& line) {
    return !Field(line.fields, line.place)["meta"]["settings"]["digests"];
  });
}

/// Those that the teacher and the student share. See run_settings.hpp.
OrderedJson job_settings(const RankJob& job, const CompressOptions& cache, const GenerateOptions& generate) {
  OrderedJson settings{
      {"model", job.setup.model}, {"mode", job.mode}, {"encoding", job.encoding}, {"dtype", job.setup.dtype}};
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

void run_job(const RankJob& job, const Inputs& inputs, std::span<const Row> rows, OrderedJson settings,
             const Driver& driver, const RoleWork& work) {
  const std::filesystem::path output = rank_path(job.out, job.rank.rank);
  inputs.check_output(output);
  // An output that cannot be continued is refused before the model loads, unless the model's files are the reason.
  if (lacks_digests(RowFile(job.out, job.rank, dump(settings), rows).path())) {
    driver.warn(unverified_warning(output));
    if (const std::string type = settings.at("cache_dtype"); type != "auto" && !float_type_named(type))
      driver.warn(output.string() + " has rows from an earlier quantizer, which lost more than today's does");
  }

  const Pipeline pipeline = driver.load_pipeline();
  settings["digests"].update(model_digests(pipeline, ChatOptions{.enable_thinking = true}));
  RowFile file(job.out, job.rank, dump(settings), rows);
  if (file.pending().empty()) return driver.note(output.string() + " is complete");

  const CountedProgress progress = driver.begin_work(output.filename().string());
  int64_t done = 0;
  const auto write = [&](const Row& row, std::span<const std::string> warnings) {
    file.write(row);
    std::ranges::for_each(warnings, driver.warn);
    progress(++done, std::ssize(file.pending()));
  };
  work(pipeline, file.pending(), write, file.pending().size() == rows.size() ? Portion::whole_job : Portion::part);
}

}  // namespace

void run_teacher_job(const RankJob& job, const std::string& data, std::span<const Row> problems,
                     reasoning::TeacherOptions options, const Driver& driver) {
  options.generate.validate();
  OrderedJson settings = PressFiles(job.setup.plugins).settings_of(options.press);
  settings.update({{"role", "teacher"}, {"data", data}, {"press", options.press.spec()}});
  settings.update(job_settings(job, options.cache, options.generate));
  run_job(job, Inputs().add(data), problems, std::move(settings), driver,
          [&](const Pipeline& pipeline, std::span<const Row> pending, const RowSink& sink, Portion portion) {
            options.press = driver.bind(options.press, pipeline.model());
            teach(pipeline, pending, options, sink, portion);
          });
}

std::vector<Row> read_teacher_output(std::span<const std::string> data, const std::string& mode,
                                     const std::string& encoding, const Notify& warn) {
  const std::vector<std::filesystem::path> files(data.begin(), data.end());
  std::vector<Row> traces = reasoning::read_traces(files, mode, encoding);
  if (const auto bare = std::ranges::find(traces, "", &Row::prompt); bare != traces.end())
    warn(bare->place + " has no problem or prompt; the student sees only the trace of such rows");
  Coverage coverage(files);
  for (const Row& trace : traces) {
    const Json meta = Json::parse(trace.meta);
    coverage.add(Field(meta, trace.place));
  }
  if (const std::string gaps = coverage.gaps(); !gaps.empty()) warn("of the teacher's output, " + gaps);
  return traces;
}

void run_student_job(const RankJob& job, const std::vector<std::string>& data, std::span<const Row> traces,
                     reasoning::StudentOptions options, const Driver& driver) {
  options.generate.validate();
  reasoning::Method& method = options.method;
  OrderedJson settings = PressFiles(job.setup.plugins).settings_of(method.press);
  settings.update({{"role", "student"},
                   {"data", data},
                   {"method", method.name},
                   {"press", method.press.spec()},
                   {"mem_len", method.mem_len},
                   {"compress_prompt_kv", options.compress_prompt_kv}});
  settings.update(job_settings(job, options.cache, options.generate));
  run_job(job, Inputs().add(data), traces, std::move(settings), driver,
          [&](const Pipeline& pipeline, std::span<const Row> pending, const RowSink& sink, Portion portion) {
            method.press = driver.bind(method.press, pipeline.model());
            study(pipeline, pending, options, sink, portion);
          });
}

}  // namespace kvpress::detail
