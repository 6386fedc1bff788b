#pragma once

#include <kvpress/pipeline/pipeline.hpp>

#include "core/json.hpp"
#include "core/notify.hpp"

namespace kvpress::detail {

struct BenchmarkOptions {
  int64_t context_tokens = 4096;  ///< In each sequence
  int64_t new_tokens = 64;
  int64_t batch_size = 1;
  int64_t repeats = 3;
  std::vector<int64_t> question_tokens;  ///< A pass of each length is timed, over one sequence's finished context.
  CompressOptions cache;
};

/// Times are medians over the repeats. Rates and bytes are those of the whole batch.
struct BenchmarkResult {
  struct Work {
    int64_t tokens = 0;
    double seconds = 0;

    double per_second() const { return tokens == 0 ? 0 : static_cast<double>(tokens) / seconds; }
  };

  Work prefill;  ///< Without the press's time
  Work decode;
  double compress_seconds = 0;
  double decode_step_seconds = 0;
  std::vector<double> question_seconds;  ///< For each of the options' question_tokens
  int64_t cache_bytes = 0;               ///< After the prefill
  int64_t peak_bytes = 0;
  int64_t final_bytes = 0;

  /// Without the questions.
  OrderedJson json() const;
};

/// Times prefill, presses and decoding on random tokens.
class Benchmark {
 public:
  /// Throws if the tokens do not fit the model.
  Benchmark(Model model, BenchmarkOptions options);

  /// After a short run to warm up.
  BenchmarkResult measure(const AnyPress& press, const Notify& warn) const;

 private:
  Model model_;
  BenchmarkOptions options_;
};

}  // namespace kvpress::detail
