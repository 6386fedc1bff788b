#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "reasoning/jobs.hpp"

namespace kvpress::cli {
namespace {

using reasoning::Method;

/// The flags that the teacher and the student share.
struct JobFlags {
  ModelFlags model;
  CacheFlags cache;
  RankFlags ranks;
  detail::Job job;

  void add_to(CLI::App& app, int64_t& batch_size) {
    model.add_to(app);
    model.add_prompt_flags_to(app);
    add_encoding_flag(app, job.encoding);
    cache.add_to(app);
    app.add_option("--out-jsonl", job.out, "Each rank writes OUT.rank{rank}.jsonl, and resumes it")->required();
    app.add_option("--mode", job.mode,
                   "math, ifeval, medcalc, medxpertqa, ruler or livecodebench; by default from the data");
    add_count(app, "--batch-size", batch_size, 1, "Rows that decode together");
    ranks.add_to(app);
  }

  detail::Job settle(const PluginFlags& plugins, std::vector<std::string> data) {
    job.setup = ranks.settle(model, plugins);
    job.data = std::move(data);
    return job;
  }
};

class Teacher {
 public:
  void add_flags(CLI::App& app) {
    app.add_option("--data", data_, "Problems as JSON Lines, a JSON array or CSV")->required();
    job_.add_to(app, options_.batch_size);
    add_count(app, "--teacher-decode-tokens,--decode-tokens", options_.generate.max_new_tokens, 0, "For each row");
    add_sampling_flags(app, options_.generate);
    press_.add_to(app);
    add_keep_prompt_flag(app, options_.keep_prompt);
  }

  void run() {
    options_.press = press_.make();
    const AnyPress& press = options_.press;
    if (press && !press->schedule().decoding)
      warn(press.spec() + " compresses only the prompt; a decoding press acts on the trace");
    options_.cache = job_.cache.options();
    detail::run_teacher_job(job_.settle(press_.plugins, {data_}), options_, job_.model.driver());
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
    job_.add_to(app, options_.batch_size);
    app.add_option("--method", names_, "One or more press specs, or the controls full, no_trace and tail")->required();
    app.add_option("--mem-len", mem_lens_, "One or more counts of the trace's entries to keep per head")
        ->transform(at_least(0));
    app.add_flag("--compress-prompt-kv", options_.compress_prompt_kv, "Let prompt and trace compete for mem_len");
    add_count(app, "--student-decode-tokens,--decode-tokens", options_.generate.max_new_tokens, 0, "For each row");
    add_sampling_flags(app, options_.generate);
    plugins_.add_to(app);
  }

  void run() {
    std::vector<Method> methods = pairings();
    options_.cache = job_.cache.options();
    detail::run_student_job(job_.settle(plugins_, data_), std::move(methods), options_, job_.model.driver());
  }

 private:
  /// Among several, a method that has no use for mem_len comes once, with 0 for it.
  std::vector<Method> pairings() const {
    const Registry registry = plugins_.registry();
    const bool is_sweep = names_.size() * mem_lens_.size() > 1;
    std::vector<Method> methods;
    for (const std::string& name : names_) {
      for (const int64_t mem_len : mem_lens_) {
        Method method = Method::make(registry, name, std::max<int64_t>(mem_len, 1));
        const bool uses_mem_len = method.trace == Method::Trace::tail || (method.press && !method.ignores_mem_len);
        if (uses_mem_len && mem_len == 0) detail::fail("--method {} needs --mem-len of at least 1", name);
        if (method.ignores_mem_len) warn(name + " goes by its own parameters, not by mem_len");
        method.mem_len = is_sweep && !uses_mem_len ? 0 : mem_len;
        const auto is_same = [&](const Method& known) {
          return known.name == method.name && known.mem_len == method.mem_len;
        };
        if (std::ranges::none_of(methods, is_same)) methods.push_back(std::move(method));
      }
    }
    return methods;
  }

  JobFlags job_;
  PluginFlags plugins_;
  reasoning::StudentOptions options_;
  std::vector<std::string> data_;
  std::vector<std::string> names_;
  std::vector<int64_t> mem_lens_{0};  ///< 0 if not given, as the settings record it.
};

}  // namespace

void add_teacher(CLI::App& program) {
  add_command<Teacher>(program, "teacher", "Write a reasoning trace for each problem");
}

void add_student(CLI::App& program) {
  add_command<Student>(program, "student", "Answer each problem from the compressed cache of its trace");
}

}  // namespace kvpress::cli
