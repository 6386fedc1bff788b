#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "reasoning/reasoning.hpp"

namespace kvpress::cli {
namespace {

using reasoning::Method;
using reasoning::Rank;

/// The flags that the teacher and the student share.
struct JobFlags {
  ModelFlags model;
  CacheFlags cache;
  std::string out;
  std::string mode;
  std::string encoding;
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

  /// The rank is the launcher's unless the flags say otherwise, and it chooses the model's device.
  detail::RankJob settle(const PluginFlags& plugins) {
    Rank own = Rank::from_environment();
    if (world_size > 1 && !rank && own.world_size == 1) detail::fail("--world-size needs --rank");
    if (rank && own.world_size == 1) own.local_rank = *rank;
    own = {rank.value_or(own.rank), world_size.value_or(own.world_size), local_rank.value_or(own.local_rank),
           own.local_size};
    model.local_rank = own.local_rank;
    model.local_ranks = own.local_size;
    model.may_spread = own.world_size == 1 || (own.local_size == 1 && !rank);
    parse_device(model.device_map.empty() ? model.device : model.device_map);
    return {.setup = model.setup(plugins), .mode = mode, .encoding = encoding, .out = out, .rank = own};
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
    options_.press = press_.make();
    const AnyPress& press = options_.press;
    if (press && !press->schedule().decoding)
      warn(press.spec() + " compresses only the prompt; a decoding press acts on the trace");
    options_.cache = job_.cache.options();
    options_.batch_size = job_.batch_size;
    const std::vector<reasoning::Row> problems = reasoning::read_problems(data_, job_.mode, job_.encoding);
    detail::run_teacher_job(job_.settle(press_.plugins), data_, problems, options_, job_.model.driver());
  }

 private:
  JobFlags job_;
  PressFlags press_;
  reasoning::TeacherOptions options_;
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
    const std::vector<reasoning::Row> traces = detail::read_teacher_output(data_, job_.mode, job_.encoding, warn);
    detail::run_student_job(job_.settle(plugins_), data_, traces, options_, job_.model.driver());
  }

 private:
  JobFlags job_;
  PluginFlags plugins_;
  reasoning::StudentOptions options_;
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
