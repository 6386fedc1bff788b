#include <kvpress/reasoning/teacher_student.hpp>

#include "cli/flags.hpp"
#include "cli/outputs.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "reasoning/meta.hpp"
#include "reasoning/roles.hpp"
#include "runs/digests.hpp"
#include "runs/journal.hpp"
#include "runs/run_settings.hpp"

namespace kvpress::cli {
namespace {

using detail::Portion;

bool lacks_digests(const std::filesystem::path& output) {
  return std::ranges::any_of(detail::Journal::read(output), [](const detail::Record& line) {
    return !detail::Field(line.fields, line.place)["meta"]["settings"]["digests"];
  });
}

/// What the teacher and the student share: flags, ranks, resuming and progress.
struct Job {
  ModelFlags model;
  CacheFlags cache;
  std::string out;
  std::string mode;
  std::string encoding;
  Inputs inputs;
  int64_t batch_size = 8;
  std::optional<int64_t> rank;
  std::optional<int64_t> world_size;
  std::optional<int64_t> local_rank;

  void add_to(CLI::App& app) {
    model.add_to(app);
    model.add_prompt_flags_to(app);
    add_encoding_flag(app, encoding);
    cache.add_to(app);
    app.add_option("--out-jsonl", out, "Each rank writes OUT.rank{rank}.jsonl, and resumes it")->required();
    app.add_option("--mode", mode,
                   "math, ifeval, medcalc, medxpertqa, ruler or livecodebench; by default from the data");
    app.add_option("--batch-size", batch_size, "Rows that decode together")
        ->transform(at_least(1))
        ->capture_default_str();
    app.add_option("--rank", rank, "By default from torchrun, MPI or Slurm")->transform(at_least(0));
    app.add_option("--world-size", world_size, "Likewise")->transform(at_least(1));
    app.add_option("--local-rank", local_rank, "Likewise; it picks the GPU")->transform(at_least(0));
  }

  /// `settings` are the command's own, with its press's plugins and digests. See run_settings.hpp.
  void run(std::span<const Row> rows, OrderedJson settings, const GenerateOptions& generate,
           const std::function<void(const Pipeline&, std::span<const Row>, const RowSink&, Portion)>& work) {
    generate.validate();
    Rank own = Rank::from_environment();
    if (world_size > 1 && !rank && own.world_size == 1) detail::fail("--world-size needs --rank");
    if (rank && own.world_size == 1) own.local_rank = *rank;
    own = {rank.value_or(own.rank), world_size.value_or(own.world_size), local_rank.value_or(own.local_rank),
           own.local_size};
    model.local_rank = own.local_rank;
    model.local_ranks = own.local_size;
    model.may_spread = own.world_size == 1 || (own.local_size == 1 && !rank);
    parse_device(model.device_map.empty() ? model.device : model.device_map);

    settings.update({{"model", model.name},
                     {"mode", mode},
                     {"encoding", encoding},
                     {"dtype", model.dtype},
                     {"cache_dtype", cache.type},
                     {"prefill_chunk", cache.prefill_chunk},
                     {"decode_tokens", generate.max_new_tokens},
                     {"temperature", generate.temperature},
                     {"top_p", generate.top_p},
                     {"top_k", generate.top_k},
                     {"repetition_penalty", generate.repetition_penalty},
                     {"seed", generate.seed}});
    settings.update(model.prompt_settings());
    const std::filesystem::path output = detail::rank_path(out, own.rank);
    inputs.check_output(output);
    // An output that cannot be continued is refused before the model loads, unless the model's files are the reason.
    if (lacks_digests(RowFile(out, own, detail::dump(settings), rows).path())) warn(detail::unverified_warning(output));

    const Pipeline pipeline = model.load_pipeline();
    settings["digests"].update(detail::model_digests(pipeline, ChatOptions{.enable_thinking = true}));
    RowFile file(out, own, detail::dump(settings), rows);
    if (file.pending().empty()) return note(output.string() + " is complete");

    ProgressBar bar(output.filename().string());
    int64_t done = 0;
    const auto write = [&](const Row& row, std::span<const std::string> warnings) {
      file.write(row);
      std::ranges::for_each(warnings, warn);
      bar.update(++done, std::ssize(file.pending()));
    };
    work(pipeline, file.pending(), write, file.pending().size() == rows.size() ? Portion::whole_job : Portion::part);
  }
};

class Teacher {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("--data", data_, "Problems as JSON Lines, a JSON array or CSV")->required();
    job_.add_to(app);
    app.add_option("--teacher-decode-tokens,--decode-tokens", options_.generate.max_new_tokens, "For each row")
        ->transform(at_least(0))
        ->capture_default_str();
    add_sampling_flags(app, options_.generate);
    press_.add_to(app);
  }

  void run() {
    const AnyPress press = press_.make();
    if (press && !press->schedule().decoding)
      warn(press.spec() + " compresses only the prompt; a decoding press acts on the trace");
    options_.cache = job_.cache.options();
    options_.batch_size = job_.batch_size;
    OrderedJson settings = detail::PressFiles(press_.plugins.files).settings_of(press);
    settings.update({{"role", "teacher"}, {"data", data_}, {"press", press.spec()}});
    job_.inputs.add(data_);
    job_.run(read_problems(data_, job_.mode, job_.encoding), settings, options_.generate,
             [&](const Pipeline& pipeline, std::span<const Row> rows, const RowSink& sink, Portion portion) {
               options_.press = bind_press(press, pipeline.model());
               detail::teach(pipeline, rows, options_, sink, portion);
             });
  }

 private:
  Job job_;
  PressFlags press_;
  TeacherOptions options_;
  std::string data_;
};

class Student {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("--data", data_, "One or more of the teacher's files")->required();
    job_.add_to(app);
    app.add_option("--method", method_, "A press spec, or the control full, no_trace or tail")->required();
    app.add_option("--mem-len", mem_len_, "Entries of the trace to keep per head")->transform(at_least(0));
    app.add_flag("--compress-prompt-kv", options_.compress_prompt_kv, "Let prompt and trace compete for mem_len");
    app.add_option("--student-decode-tokens,--decode-tokens", options_.generate.max_new_tokens, "For each row")
        ->transform(at_least(0))
        ->capture_default_str();
    add_sampling_flags(app, options_.generate);
    plugins_.add_to(app);
  }

  void run() {
    Method& method = options_.method = Method::make(plugins_.registry(), method_, std::max<int64_t>(mem_len_, 1));
    const bool uses_mem_len = method.trace == Method::Trace::tail || (method.press && !method.ignores_mem_len);
    if (uses_mem_len && mem_len_ == 0) detail::fail("--method {} needs --mem-len of at least 1", method_);
    if (method.ignores_mem_len) warn(method_ + " goes by its own parameters, not by mem_len");
    method.mem_len = mem_len_;
    options_.cache = job_.cache.options();
    options_.batch_size = job_.batch_size;

    OrderedJson settings = detail::PressFiles(plugins_.files).settings_of(method.press);
    settings.update({{"role", "student"},
                     {"data", data_},
                     {"method", method.name},
                     {"press", method.press.spec()},
                     {"mem_len", method.mem_len},
                     {"compress_prompt_kv", options_.compress_prompt_kv}});
    job_.inputs.add(data_);
    job_.run(read_data(), settings, options_.generate,
             [&](const Pipeline& pipeline, std::span<const Row> rows, const RowSink& sink, Portion portion) {
               method.press = bind_press(method.press, pipeline.model());
               detail::study(pipeline, rows, options_, sink, portion);
             });
  }

 private:
  std::vector<Row> read_data() const {
    const std::vector<std::filesystem::path> files(data_.begin(), data_.end());
    std::vector<Row> traces = read_traces(files, job_.mode, job_.encoding);
    if (const auto bare = std::ranges::find(traces, "", &Row::prompt); bare != traces.end()) {
      warn(bare->place + " has no problem or prompt; the student sees only the trace of such rows");
    }
    detail::Coverage coverage(files);
    for (const Row& row : traces) {
      const detail::Json meta = detail::Json::parse(row.meta);
      coverage.add(detail::Field(meta, row.place));
    }
    if (const std::string gaps = coverage.gaps(); !gaps.empty()) warn("of the teacher's output, " + gaps);
    return traces;
  }

  Job job_;
  PluginFlags plugins_;
  StudentOptions options_;
  std::vector<std::string> data_;
  std::string method_;
  int64_t mem_len_ = 0;  ///< 0 if not given, as the settings record it.
};

}  // namespace

void add_teacher(CLI::App& program) {
  add_command<Teacher>(program, "teacher", "Write a reasoning trace for each problem");
}

void add_student(CLI::App& program) {
  add_command<Student>(program, "student", "Answer each problem from the compressed cache of its trace");
}

}  // namespace kvpress::cli
