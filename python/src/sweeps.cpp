#include <kvpress/text/text_file.hpp>

#include "bindings.hpp"
#include "sweep/evaluation.hpp"

namespace kvpress::python {
namespace {

using detail::SampleSource;

/// What a sweep tries: every pairing of a spec, a ratio or budget, and a cache type.
struct Grid {
  std::vector<std::string> specs;
  std::vector<double> ratios;
  std::vector<int64_t> budgets;
  std::vector<std::string> cache_types;
};

/// An evaluation without its model and its grid.
struct SweepOptions : SampleSource {
  uint64_t seed = 0;
  int64_t prefill_chunk = 0;
  bool query_aware = false;
  bool keep_prompt = false;
  int64_t batch_size = detail::EvaluationOptions().batch_size;
  detail::CountedProgress progress;
  bool names_control_tokens = false;  ///< See RunSetup.
};

detail::Evaluation plan_sweep(const Registry& registry, const Grid& grid, const SweepOptions& options) {
  detail::Evaluation evaluation{.source = static_cast<const SampleSource&>(options),
                                .sweep = detail::make_sweep(registry, grid.specs, grid.ratios, grid.budgets, warn),
                                .options = {.cache = {.session = {.seed = options.seed},
                                                      .prefill_chunk = options.prefill_chunk,
                                                      .progress = [](double /*part*/) { check_signals(); }},
                                            .query_aware = options.query_aware,
                                            .keep_prompt = options.keep_prompt,
                                            .batch_size = options.batch_size}};
  for (const std::string& name : grid.cache_types)
    evaluation.cache_types.push_back(detail::cache_type_of(with_named_cache_type({}, name)));
  evaluation.source.read_text = read_text_file;
  return evaluation;
}

/// Returns the lines of results.jsonl.
std::string run_sweep(const Pipeline& pipeline, const std::string& dtype, const std::string& weights,
                      const Registry& registry, const Grid& grid, const SweepOptions& options,
                      const std::filesystem::path& folder) {
  detail::Evaluation evaluation = plan_sweep(registry, grid, options);
  evaluation.folder = folder;
  evaluation.setup = {.model = pipeline.model().info()->name,
                      .dtype = dtype,
                      .weights = weights,
                      .prompts = pipeline.prompt_options(),
                      .names_control_tokens = options.names_control_tokens};
  const auto bind = [](const AnyPress& press, const Model& model) { return bind_press(press, model.info()); };
  const auto progress = [&](int64_t done, int64_t total) {
    if (options.progress) options.progress(done, total);
  };
  const detail::Driver driver{.load_pipeline = [&] { return pipeline; },
                              .bind = bind,
                              .begin_work = [&](const std::string& /*label*/) { return progress; },
                              .note = warn,
                              .warn = warn};
  const detail::Report report = detail::run_evaluation(std::move(evaluation), registry, driver).value();
  std::ranges::for_each(report.warnings, warn);
  return report.lines;
}

}  // namespace

void bind_sweeps(py::module_& module) {
  py::class_<Grid>(module, "Grid")
      .def(py::init<std::vector<std::string>, std::vector<double>, std::vector<int64_t>, std::vector<std::string>>());

  py::class_<SweepOptions>(module, "SweepOptions")
      .def(py::init())
      .def_readwrite("data", &SweepOptions::data)
      .def_readwrite("encoding", &SweepOptions::encoding)
      .def_readwrite("mode", &SweepOptions::mode)
      .def_readwrite("tasks", &SweepOptions::tasks)
      .def_readwrite("context_tokens", &SweepOptions::context_tokens)
      .def_readwrite("samples", &SweepOptions::count)
      .def_readwrite("max_new_tokens", &SweepOptions::max_new_tokens)
      .def_readwrite("distractors", &SweepOptions::distractors)
      .def_readwrite("haystack", &SweepOptions::haystack)
      .def_readwrite("plain_rows", &SweepOptions::plain_rows)
      .def_readwrite("seed", &SweepOptions::seed)
      .def_readwrite("prefill_chunk", &SweepOptions::prefill_chunk)
      .def_readwrite("query_aware", &SweepOptions::query_aware)
      .def_readwrite("keep_prompt", &SweepOptions::keep_prompt)
      .def_readwrite("batch_size", &SweepOptions::batch_size)
      .def_readwrite("names_control_tokens", &SweepOptions::names_control_tokens)
      .def_readwrite("progress", &SweepOptions::progress);

  module.def("run_sweep", run_sweep, WithoutGil());
}

}  // namespace kvpress::python
