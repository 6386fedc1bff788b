#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "sweep/benchmark.hpp"

namespace kvpress::cli {
namespace {

class Bench {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    app.add_flag("--random-weights", random_weights_, "Read only config.json from the model's folder");
    app.add_option("--context-tokens", options_.context_tokens, "In each sequence")
        ->transform(at_least(0))
        ->capture_default_str();
    app.add_option("--new-tokens", options_.new_tokens, "Decoding steps to time")
        ->transform(at_least(0))
        ->capture_default_str();
    app.add_option("--question-tokens", options_.question_tokens,
                   "One or more lengths of a question, to time its pass over the finished context")
        ->delimiter(',')
        ->transform(at_least(1));
    app.add_option("--batch-size", options_.batch_size, "Sequences that decode together")
        ->transform(at_least(1))
        ->capture_default_str();
    app.add_option("--repeats", options_.repeats, "Runs to take the median of")
        ->transform(at_least(1))
        ->capture_default_str();
    sweep_.add_to(app);
    cache_.add_to(app);
    app.add_flag("--json", json_, "Print one JSON line for each press, ratio and question");
  }

  void run() {
    const std::vector<detail::SweepPoint> sweep = sweep_.make();
    const Model model = random_weights_ ? model_.random_model() : model_.load_model();
    options_.cache = cache_.options();
    const detail::Benchmark benchmark(model, options_);
    std::vector<std::string> columns{"press", "budget", "prefill tok/s", "compress s", "decode tok/s", "cache"};
    for (const int64_t tokens : options_.question_tokens) columns.push_back(fmt::format("question of {}, s", tokens));
    Table table(columns, "l" + std::string(columns.size() - 1, 'r'));
    for (const detail::SweepPoint& point : sweep) {
      const detail::BenchmarkResult result = benchmark.measure(bind_press(point.press, model), warn);
      if (json_) print_lines(point, result);
      std::vector<std::string> cells{point.typed,
                                     format_budget(point.budget),
                                     fmt::format("{:.1f}", result.prefill_tokens_per_second),
                                     fmt::format("{:.3f}", result.compress_seconds),
                                     fmt::format("{:.1f}", result.decode_tokens_per_second),
                                     format_bytes(result.cache_bytes)};
      for (const double seconds : result.question_seconds) cells.push_back(fmt::format("{:.4f}", seconds));
      table.add(cells);
    }
    if (!json_) table.show();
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
