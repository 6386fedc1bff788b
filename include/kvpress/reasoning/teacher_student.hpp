#pragma once

#include <kvpress/pipeline/pipeline.hpp>
#include <kvpress/press/registry.hpp>
#include <kvpress/reasoning/files.hpp>

namespace kvpress::reasoning {

/// Gets each row as soon as it is finished, with the session's warnings. That need not be the rows' order.
using RowSink = std::function<void(const Row& row, std::span<const std::string> warnings)>;

struct TeacherOptions {
  GenerateOptions generate{.max_new_tokens = 12000, .temperature = 0.6, .top_p = 0.95, .top_k = 20};
  AnyPress press;
  CompressOptions cache;
  int64_t batch_size = 8;
  /// The prompt stays whole, on top of the press's budget.
  bool keep_prompt = false;
};

/// Samples a reasoning trace and an answer for each problem, with thinking on.
void run_teacher(const Pipeline& pipeline, std::span<const Row> problems, const TeacherOptions& options,
                 const RowSink& sink);

/// How a student gets to see a trace.
struct Method {
  enum class Trace {
    whole,  ///< It is fed whole, and the press compresses it.
    tail,   ///< Only its last mem_len tokens are fed.
    none,
  };

  std::string name;
  Trace trace = Trace::whole;
  AnyPress press;
  int64_t mem_len = 0;
  bool ignores_mem_len = false;  ///< The press, such as dms, goes by its own parameters.

  /// `name` is a control (full, no_trace, tail) or a spec. The bare name of a press with a window, such as snapkv,
  /// gets one that fits `mem_len`, as its default would leave small budgets nothing to choose.
  static Method make(const Registry& registry, const std::string& name, int64_t mem_len);
};

struct StudentOptions {
  Method method;
  /// The prompt competes with the trace for mem_len, instead of being kept on top of it.
  bool compress_prompt_kv = false;
  GenerateOptions generate{.max_new_tokens = 1500};
  CompressOptions cache;
  int64_t batch_size = 8;
};

/// Answers each problem from the compressed cache of its trace. It never sees the teacher's answer.
void run_student(const Pipeline& pipeline, std::span<const Row> traces, const StudentOptions& options,
                 const RowSink& sink);

/// From 0 to 1, for the row's reference answer. Empty if it has none, if its mode needs an official grader, or if
/// the response leaves open which of several answers it gives.
std::optional<double> grade(const Row& row, std::string_view response);

}  // namespace kvpress::reasoning
