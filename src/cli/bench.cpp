#include <random>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"

namespace kvpress::cli {
namespace {

struct Measurement {
  double prefill_seconds = 0;
  double compress_seconds = 0;
  double decode_seconds = 0;
  double step_seconds = 0;
  int64_t cache_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t final_bytes = 0;
};

double median(std::vector<Measurement> runs, double Measurement::* field) {
  std::ranges::sort(runs, {}, field);
  return (runs[runs.size() / 2].*field + runs[(runs.size() - 1) / 2].*field) / 2;
}

class Bench {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    app.add_flag("--random-weights", random_weights_, "Read only config.json from the model's folder");
    app.add_option("--context-tokens", context_tokens_, "In each sequence")
        ->transform(at_least(0))
        ->capture_default_str();
    app.add_option("--new-tokens", new_tokens_, "Decoding steps to time")
        ->transform(at_least(0))
        ->capture_default_str();
    app.add_option("--batch-size", batch_size_, "Sequences that decode together")
        ->transform(at_least(1))
        ->capture_default_str();
    app.add_option("--repeats", repeats_, "Runs to take the median of")->transform(at_least(1))->capture_default_str();
    sweep_.add_to(app);
    cache_.add_to(app);
    app.add_flag("--json", json_, "Print one JSON line for each press and ratio");
  }

  void run() const {
    const std::vector<SweepFlags::Setting> settings = sweep_.make();
    const Model model = random_weights_ ? model_.random_model() : model_.load_model();
    if (context_tokens_ + new_tokens_ > model.info()->max_positions) {
      detail::fail("{} + {} tokens are beyond the model's maximum length of {}", context_tokens_, new_tokens_,
                   model.info()->max_positions);
    }
    Table table({"press", "budget", "prefill tok/s", "compress s", "decode tok/s", "cache"}, "lrrrrr");
    for (const SweepFlags::Setting& setting : settings) {
      const AnyPress press = bind_press(setting.press, model);
      measure(model, press, std::min<int64_t>(context_tokens_, 24), std::min<int64_t>(new_tokens_, 2), false);
      std::vector<Measurement> runs(repeats_);
      for (Measurement& run : runs) run = measure(model, press, context_tokens_, new_tokens_, true);

      const auto rate = [&](int64_t tokens, double Measurement::* seconds) {
        return tokens == 0 ? 0 : static_cast<double>(batch_size_ * tokens) / median(runs, seconds);
      };
      const double prefill = rate(context_tokens_, &Measurement::prefill_seconds);
      const double decode = rate(new_tokens_, &Measurement::decode_seconds);
      const double compress = median(runs, &Measurement::compress_seconds);
      OrderedJson line = setting.json();
      line.update({{"prefill_tok_s", prefill},
                   {"compress_s", compress},
                   {"decode_tok_s", decode},
                   {"decode_step_s", median(runs, &Measurement::step_seconds)},
                   {"cache_bytes", runs[0].cache_bytes},
                   {"peak_cache_bytes", runs[0].peak_bytes},
                   {"final_cache_bytes", runs[0].final_bytes}});
      if (json_) print_json(line);
      table.add({setting.typed, format_budget(setting.budget), fmt::format("{:.1f}", prefill),
                 fmt::format("{:.3f}", compress), fmt::format("{:.1f}", decode), format_bytes(runs[0].cache_bytes)});
    }
    if (!json_) table.show();
  }

 private:
  Measurement measure(const Model& model, const AnyPress& press, int64_t context_tokens, int64_t new_tokens,
                      bool warns) const {
    std::mt19937 random(0);
    const auto draw = [&](int64_t count) {
      std::vector<TokenId> tokens(count);
      for (TokenId& token : tokens) token = static_cast<TokenId>(random() % model.vocab_size());
      return tokens;
    };
    Measurement result;
    std::vector<GenerationRequest> requests;
    for (int64_t i = 0; i < batch_size_; ++i) {
      Session session(model.info(), press, cache_.options().session);
      const std::vector<TokenId> context = draw(context_tokens);
      const detail::Stopwatch watch;
      model.prefill(session, context, {.chunk = cache_.prefill_chunk});
      result.prefill_seconds += watch.seconds() - session.compress_seconds();
      result.compress_seconds += session.compress_seconds();
      result.cache_bytes += session.stats().bytes;
      requests.push_back({std::move(session), draw(1), {.max_new_tokens = new_tokens, .ignore_stop_tokens = true}});
    }
    const detail::Stopwatch watch;
    auto next = requests.begin();
    generate_batch(
        model, batch_size_, [&] { return next == requests.end() ? std::nullopt : std::optional(std::move(*next++)); },
        [&](int64_t, const Generation& generation) {
          result.decode_seconds = watch.seconds();
          // Each sequence's first token comes from a step of its own, which is left out here.
          if (new_tokens > 1) result.step_seconds = generation.decode_seconds / static_cast<double>(new_tokens - 1);
          result.peak_bytes += generation.session.stats().peak_bytes;
          result.final_bytes += generation.session.stats().bytes;
          if (warns) warn_all(generation.session);
        });
    return result;
  }

  ModelFlags model_;
  SweepFlags sweep_;
  CacheFlags cache_;
  int64_t context_tokens_ = 4096;
  int64_t new_tokens_ = 64;
  int64_t batch_size_ = 1;
  int64_t repeats_ = 3;
  bool random_weights_ = false;
  bool json_ = false;
};

}  // namespace

void add_bench(CLI::App& program) {
  add_command<Bench>(program, "bench", "Time prefill, presses and decoding on random tokens");
}

}  // namespace kvpress::cli
