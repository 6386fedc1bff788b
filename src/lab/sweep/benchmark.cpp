#include "sweep/benchmark.hpp"

#include <random>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"

namespace kvpress::detail {
namespace {

struct Timing {
  double prefill_seconds = 0;
  double compress_seconds = 0;
  double decode_seconds = 0;
  double step_seconds = 0;
  std::vector<double> question_seconds;
  int64_t cache_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t final_bytes = 0;
};

double median(std::vector<Timing> runs, const auto& field) {
  std::ranges::sort(runs, {}, field);
  return (std::invoke(field, runs[runs.size() / 2]) + std::invoke(field, runs[(runs.size() - 1) / 2])) / 2;
}

/// The second of two passes, as the first may be the first to load a kernel.
double time_question(const Model& model, const Session& context, std::span<const TokenId> question) {
  double seconds = 0;
  for (int pass = 0; pass < 2; ++pass) {
    Session fork = context.fork();
    const Stopwatch watch;
    model.forward(fork, question, Phase::question);
    seconds = watch.seconds();
  }
  return seconds;
}

Timing time_once(const Model& model, const AnyPress& press, const BenchmarkOptions& options, const Notify& warn) {
  const int64_t new_tokens = options.new_tokens;
  std::mt19937 random(0);
  const auto draw = [&](int64_t count) {
    std::vector<TokenId> tokens(count);
    for (TokenId& token : tokens) token = static_cast<TokenId>(random() % model.vocab_size());
    return tokens;
  };
  Timing result;
  std::vector<GenerationRequest> requests;
  for (int64_t i = 0; i < options.batch_size; ++i) {
    Session session(model.info(), press, options.cache.session);
    const std::vector<TokenId> context = draw(options.context_tokens);
    const Stopwatch watch;
    model.prefill(session, context, {.chunk = options.cache.prefill_chunk});
    result.prefill_seconds += watch.seconds() - session.compress_seconds();
    result.compress_seconds += session.compress_seconds();
    result.cache_bytes += session.stats().bytes;
    requests.push_back({std::move(session), draw(1), {.max_new_tokens = new_tokens, .ignore_stop_tokens = true}});
  }
  for (const int64_t tokens : options.question_tokens)
    result.question_seconds.push_back(time_question(model, requests[0].session, draw(tokens)));
  const Stopwatch watch;
  auto next = requests.begin();
  generate_batch(
      model, options.batch_size,
      [&] { return next == requests.end() ? std::nullopt : std::optional(std::move(*next++)); },
      [&](int64_t, const Generation& generation) {
        result.decode_seconds = watch.seconds();
        // Each sequence's first token comes from a step of its own, which is left out here.
        if (new_tokens > 1) result.step_seconds = generation.decode_seconds / static_cast<double>(new_tokens - 1);
        result.peak_bytes += generation.session.stats().peak_bytes;
        result.final_bytes += generation.session.stats().bytes;
        std::ranges::for_each(generation.session.warnings(), warn);
      });
  return result;
}

}  // namespace

OrderedJson BenchmarkResult::json() const {
  return {{"prefill_tok_s", prefill_tokens_per_second},
          {"compress_s", compress_seconds},
          {"decode_tok_s", decode_tokens_per_second},
          {"decode_step_s", decode_step_seconds},
          {"cache_bytes", cache_bytes},
          {"peak_cache_bytes", peak_bytes},
          {"final_cache_bytes", final_bytes}};
}

Benchmark::Benchmark(Model model, BenchmarkOptions options) : model_(std::move(model)), options_(std::move(options)) {
  int64_t later_tokens = options_.new_tokens;
  for (const int64_t tokens : options_.question_tokens) later_tokens = std::max(later_tokens, tokens);
  if (later_tokens > model_.info()->max_positions - options_.context_tokens) {
    fail("{} + {} tokens are beyond the model's maximum length of {}", options_.context_tokens, later_tokens,
         model_.info()->max_positions);
  }
}

BenchmarkResult Benchmark::measure(const AnyPress& press, const Notify& warn) const {
  BenchmarkOptions warm_up = options_;
  warm_up.context_tokens = std::min<int64_t>(options_.context_tokens, 24);
  warm_up.new_tokens = std::min<int64_t>(options_.new_tokens, 2);
  warm_up.question_tokens.clear();
  time_once(model_, press, warm_up, [](const std::string& /*warning*/) {});

  std::vector<Timing> runs(options_.repeats);
  for (Timing& run : runs) run = time_once(model_, press, options_, warn);
  const auto rate = [&](int64_t tokens, double Timing::* seconds) {
    return tokens == 0 ? 0 : static_cast<double>(options_.batch_size * tokens) / median(runs, seconds);
  };
  std::vector<double> question_seconds;
  for (size_t i = 0; i < options_.question_tokens.size(); ++i)
    question_seconds.push_back(median(runs, [i](const Timing& run) { return run.question_seconds[i]; }));
  return {.prefill_tokens_per_second = rate(options_.context_tokens, &Timing::prefill_seconds),
          .compress_seconds = median(runs, &Timing::compress_seconds),
          .decode_tokens_per_second = rate(options_.new_tokens, &Timing::decode_seconds),
          .decode_step_seconds = median(runs, &Timing::step_seconds),
          .question_seconds = question_seconds,
          .cache_bytes = runs[0].cache_bytes,
          .peak_bytes = runs[0].peak_bytes,
          .final_bytes = runs[0].final_bytes};
}

}  // namespace kvpress::detail
