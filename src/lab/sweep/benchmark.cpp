#include "sweep/benchmark.hpp"

#include <random>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "store/driver.hpp"

namespace kvpress::detail {
namespace {

std::vector<double*> times_in(BenchmarkResult& run) {
  std::vector times{&run.prefill.seconds, &run.decode.seconds, &run.compress_seconds, &run.decode_step_seconds};
  for (double& seconds : run.question_seconds) times.push_back(&seconds);
  return times;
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

BenchmarkResult time_once(const Model& model, const AnyPress& press, const BenchmarkOptions& options,
                          const Notify& warn) {
  const int64_t new_tokens = options.new_tokens;
  std::mt19937 random(0);
  const auto draw = [&](int64_t count) {
    std::vector<TokenId> tokens(count);
    for (TokenId& token : tokens) token = static_cast<TokenId>(random() % model.vocab_size());
    return tokens;
  };
  BenchmarkResult result{.prefill = {options.batch_size * options.context_tokens},
                         .decode = {options.batch_size * new_tokens}};
  std::vector<GenerationRequest> requests;
  for (int64_t i = 0; i < options.batch_size; ++i) {
    Session session(model.info(), press, options.cache.session);
    const std::vector<TokenId> context = draw(options.context_tokens);
    const Stopwatch watch;
    model.prefill(session, context, {.chunk = options.cache.prefill_chunk});
    result.prefill.seconds += watch.seconds() - session.compress_seconds();
    result.compress_seconds += session.compress_seconds();
    result.cache_bytes += session.stats().bytes;
    requests.push_back({std::move(session), draw(1), {.max_new_tokens = new_tokens, .ignore_stop_tokens = true}});
  }
  for (const int64_t tokens : options.question_tokens)
    result.question_seconds.push_back(time_question(model, requests[0].session, draw(tokens)));
  const Stopwatch watch;
  const auto take = [&](size_t place) { return std::move(requests[place]); };
  generate_each(model, requests.size(), options.batch_size, take, [&](int64_t, const Generation& generation) {
    result.decode.seconds = watch.seconds();
    // Each sequence's first token comes from a step of its own, which is left out here.
    if (new_tokens > 1) result.decode_step_seconds = generation.decode_seconds / static_cast<double>(new_tokens - 1);
    result.peak_bytes += generation.session.stats().peak_bytes;
    result.final_bytes += generation.session.stats().bytes;
    std::ranges::for_each(generation.session.warnings(), warn);
  });
  return result;
}

}  // namespace

OrderedJson BenchmarkResult::json() const {
  return {
      {"prefill_tok_s", prefill.per_second()}, {"compress_s", compress_seconds}, {"decode_tok_s", decode.per_second()},
      {"decode_step_s", decode_step_seconds},  {"cache_bytes", cache_bytes},     {"peak_cache_bytes", peak_bytes},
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

  std::vector<BenchmarkResult> runs(options_.repeats);
  for (BenchmarkResult& run : runs) run = time_once(model_, press, options_, warn);
  BenchmarkResult result = runs[0];
  const std::vector<double*> times = times_in(result);
  for (size_t i = 0; i < times.size(); ++i) {
    std::vector<double> seconds;
    for (BenchmarkResult& run : runs) seconds.push_back(*times_in(run)[i]);
    std::ranges::sort(seconds);
    *times[i] = (seconds[runs.size() / 2] + seconds[(runs.size() - 1) / 2]) / 2;
  }
  return result;
}

}  // namespace kvpress::detail
