#pragma once

#include "store/shared_prefill.hpp"
#include "sweep/divergence.hpp"
#include "sweep/samples.hpp"

namespace kvpress::detail {

struct Grade {
  double score = 0;               ///< For text to predict, its mean log-probability.
  bool cut_off_thinking = false;  ///< The reply ended before its thinking did, so it has no answer.
  Overlap overlap;
  std::string answer;         ///< What follows the thinking, or all of a reply that was cut off in it; trimmed
  std::string extracted;      ///< For a problem, what its grader took for the answer
  bool is_undecided = false;  ///< The reply leaves open which answer it gives, and scores 0.
};

/// How one press did on one sample.
struct Outcome {
  std::string text;  ///< The whole reply, with any thinking.
  bool hit_token_limit = false;
  Grade grade;
  double kl = 0;                      ///< KL(uncompressed ‖ compressed), averaged over the uncompressed model's answer.
  std::optional<double> expected_kl;  ///< The mean of what `auto` expected for the parts of the context
  CacheStats cache;
  double compress_seconds = 0;
  int64_t decode_steps = 0;  ///< Of the one answer about this context that was timed
  double decode_seconds = 0;
  std::vector<std::string> warnings;
};

struct EvaluationOptions {
  CompressOptions cache;  ///< But for its type
  bool query_aware = false;
  bool keep_prompt = false;   ///< Protects the context, and for a problem all that comes before its answer.
  bool uses_template = true;  ///< False for text to predict, which then needs no working chat template.
  int64_t batch_size = 8;
};

/// Tries presses on the questions about one context at a time. One prefill serves all presses and cache types that
/// allow it, and one compression all the questions.
class Evaluator {
 public:
  /// Gets each outcome as soon as it is known, with its question's place among those given to begin().
  using OnOutcome = std::function<void(size_t question, const Outcome&)>;

  Evaluator(Pipeline pipeline, std::span<const AnyPress> presses, EvaluationOptions options);

  /// Throws if a sample of the group, which has one context, does not fit the model.
  void check(std::span<const Sample> samples, std::span<const int64_t> group) const;
  /// The samples' indices, with those that have the same context together, in the order of their first.
  std::vector<std::vector<int64_t>> group_by_context(std::span<const Sample> samples) const;
  /// Runs the uncompressed model, in its own cache type, on questions from one group. They must outlive the calls of
  /// evaluate().
  void begin(std::vector<const Sample*> questions, const OnOutcome& done);
  /// For some of the questions, by their places.
  void evaluate(const AnyPress& press, std::optional<CacheType> type, std::span<const size_t> questions,
                const OnOutcome& done);
  /// Grades what follows the reply's thinking.
  Grade grade(const Sample& sample, std::string_view reply, bool hit_token_limit) const;
  /// Of one token's keys and values, in the model's type.
  int64_t token_bytes() const;

 private:
  struct Question {
    const Sample* sample;
    ReferenceAnswer reference;
    Outcome uncompressed;
  };
  /// Gets each token of the answer to a question, with the log-probabilities that it was chosen from.
  using OnToken = std::function<void(size_t question, TokenId, const at::Tensor&)>;
  using OnBatch = std::function<void(std::span<const size_t> questions, std::span<Outcome>)>;

  std::vector<TokenId> context_of(const Sample& sample) const;

  GenerationRequest request(const Session& context, size_t question) const;
  Outcome outcome_of(const Session& context, const Sample& sample, const Generation& reply) const;
  void answer(const Session& context, std::span<const size_t> questions, const OnToken& on_token,
              const OnBatch& done) const;
  void complete_divergences(const Session& context, std::span<const size_t> questions,
                            std::span<Divergence> divergences) const;

  Pipeline pipeline_;
  EvaluationOptions options_;
  PromptInfo prompt_;
  std::string after_question_;
  Needs recorded_;

  // Of the context that was begun last.
  std::optional<SharedPrefill> prefill_;
  std::optional<Session> uncompressed_;
  std::vector<Question> questions_;
};

}  // namespace kvpress::detail
