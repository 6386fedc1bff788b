#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "sweep/benchmark.hpp"

namespace kvpress::cli {
namespace {

std::string format_budget(const std::optional<Budget>& budget) {
  if (!budget) return "-";
  return budget->as_ratio() ? fmt::format("{}", *budget->as_ratio()) : fmt::format("{} kept", *budget->as_count());
}

class Bench {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    app.add_flag("--random-weights", random_weights_, "Read only config.json from the model's folder");
    add_count(app, "--context-tokens", options_.context_tokens, 0, "In each sequence");
    add_count(app, "--new-tokens", options_.new_tokens, 0, "Decoding steps to time");
    app.add_option("--question-tokens", options_.question_tokens,
                   "One or more lengths of a question, to time its pass over the finished context")
        ->delimiter(',')
        ->transform(at_least(1));
    add_count(app, "--batch-size", options_.batch_size, 1, "Sequences that decode together");
    add_count(app, "--repeats", options_.repeats, 1, "Runs to take the median of");
    sweep_.add_to(app);
    cache_.add_to(app);
    app.add_flag("--json", json_, "Print one JSON line for each press, ratio and question");
  }

  void run() {
    const std::vector<detail::SweepPoint> sweep = sweep_.make();
    const Model model = random_weights_ ? model_.random_model() : model_.load_model();
    options_.cache = cache_.options();
    const detail::Benchmark benchmark(model, options_);
    ResultTable table{{"press", "budget", "prefill tok/s", "compress s", "decode tok/s", "cache"},
                      "lrrrrr" + std::string(options_.question_tokens.size(), 'r')};
    for (const int64_t tokens : options_.question_tokens)
      table.header.push_back(fmt::format("question of {}, s", tokens));
    for (const detail::SweepPoint& point : sweep) {
      const detail::BenchmarkResult result = benchmark.measure(bind_press(point.press, model), warn);
      if (json_) print_lines(point, result);
      std::vector<std::string> cells{point.typed,
                                     format_budget(point.budget),
                                     fmt::format("{:.1f}", result.prefill.per_second()),
                                     fmt::format("{:.3f}", result.compress_seconds),
                                     fmt::format("{:.1f}", result.decode.per_second()),
                                     format_bytes(result.cache_bytes)};
      for (const double seconds : result.question_seconds) cells.push_back(fmt::format("{:.4f}", seconds));
      table.rows.push_back(std::move(cells));
    }
    if (!json_) show(table);
  }

 private:
  void print_lines(const detail::SweepPoint& point, const detail::BenchmarkResult& result) const {
    OrderedJson line = point.json();
    line.update(result.json());
    if (result.question_seconds.empty()) print_json(line);
    for (size_t i = 0; i < result.question_seconds.size(); ++i) {
      line.update({{"question_tokens", options_.question_tokens[i]}, {"question_s", result.question_seconds[i]}});
      print_json(line);
    }
  }

  ModelFlags model_;
  SweepFlags sweep_;
  CacheFlags cache_;
  detail::BenchmarkOptions options_;
  bool random_weights_ = false;
  bool json_ = false;
};

}  // namespace

void add_bench(CLI::App& program) {
  add_command<Bench>(program, "bench", "Time prefill, presses and decoding on random tokens");
}

}  // namespace kvpress::cli
