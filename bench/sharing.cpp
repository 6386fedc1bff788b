// What sharing a context costs and saves: a fork's time beside that of a copy, and the bytes of many questions at once.
// usage: sharing_bench MODEL [DEVICE]
#include <ATen/ATen.h>

#include <chrono>
#include <cstdio>
#include <kvpress/kvpress.hpp>

namespace {

using namespace kvpress;

constexpr int64_t questions = 32;
constexpr int64_t question_tokens = 16;
constexpr int64_t answer_tokens = 16;

double median_microseconds(int repeats, const std::function<void()>& work) {
  std::vector<double> times(repeats);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    work();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

std::vector<TokenId> some_tokens(int64_t count, int64_t first) {
  std::vector<TokenId> tokens(count);
  for (int64_t i = 0; i < count; ++i) tokens[i] = static_cast<TokenId>(3 + (first + 7 * i) % 1000);
  return tokens;
}

/// Of the context and all answers together, at their end.
int64_t bytes_of_many_questions(const Model& model, const Session& context) {
  Engine engine(model, {.batch_size = questions});
  const GenerateOptions options{.max_new_tokens = answer_tokens, .ignore_stop_tokens = true};
  for (int64_t i = 0; i < questions; ++i) engine.submit({context.fork(), some_tokens(question_tokens, i), options});
  int64_t bytes = context.stats().bytes;
  while (!engine.is_idle()) {
    for (const Event& event : engine.step()) {
      if (const auto* const failed = std::get_if<Event::Failed>(&event.what)) std::rethrow_exception(failed->error);
      const auto* const finished = std::get_if<Event::Finished>(&event.what);
      if (finished == nullptr) continue;
      const CacheStats stats = finished->answer.session.stats();
      bytes += stats.bytes - stats.shared_bytes;
    }
  }
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const at::Device device = parse_device(argc > 2 ? argv[2] : "cpu");
  const Model model = Model::load(argv[1], {.devices = {device}});
  std::puts("tokens  cache MB  fork us  copy us  32 questions MB");
  for (const int64_t tokens : {64, 256, 1024, 4096}) {
    if (tokens + question_tokens + answer_tokens > model.info()->max_positions) break;
    Session context(model.info());
    model.prefill(context, some_tokens(tokens, 0));
    const int64_t bytes = context.stats().bytes;
    const at::Tensor as_large = at::zeros({bytes}, at::TensorOptions(device).dtype(at::kByte));
    const double fork = median_microseconds(201, [&] { context.fork(); });
    const double copy = median_microseconds(9, [&] { as_large.clone()[0].item(); });
    std::printf("%6ld  %8.1f  %7.0f  %7.0f  %15.1f\n", tokens, static_cast<double>(bytes) / 1e6, fork, copy,
                static_cast<double>(bytes_of_many_questions(model, context)) / 1e6);
  }
}
