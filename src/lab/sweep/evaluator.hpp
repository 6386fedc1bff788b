#pragma once

#include "core/notify.hpp"
#include "store/shared_prefill.hpp"
#include "sweep/divergence.hpp"
#include "sweep/samples.hpp"

namespace kvpress::detail {

struct EvaluationOptions {
  /// But for its type. Its seed also draws the synthetic samples. Its `progress` is called for each layer of a prefill
  /// and each token of an answer, and may throw to end the run.
  CompressOptions cache;
  bool query_aware = false;
  bool keep_prompt = false;  ///< Protects the context, and for a problem all that comes before its answer.
  int64_t batch_size = 8;    ///< Questions about one context that are answered together
};

/// Tries presses on the questions about one context at a time. One prefill serves all presses and cache types that
/// allow it, and one compression all the questions.
class Evaluator {
 public:
  /// Gets each outcome as soon as it is measured, not yet graded, with its question's place among those given to
  /// begin().
  using OnOutcome = std::function<void(size_t question, const Outcome&)>;

  /// Tells the samples how their replies start. They must outlive the object.
  Evaluator(Pipeline pipeline, std::span<Sample> samples, std::span<const AnyPress> presses, EvaluationOptions options,
            Notify warn);

  /// The samples' indices, with those that have the same context together, in the order of their first.
  std::vector<std::vector<int64_t>> groups() const;
  /// Throws if a sample of the group does not fit the model.
  void check(std::span<const int64_t> group) const;
  /// Runs the uncompressed model, in its own cache type, on questions from one group.
  void begin(std::span<const int64_t> questions, const OnOutcome& done);
  /// For some of the questions, by their places.
  void evaluate(const AnyPress& press, std::optional<CacheType> type, std::span<const size_t> questions,
                const OnOutcome& done);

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
  std::span<const Sample> samples_;
  EvaluationOptions options_;
  Notify warn_;
  PromptInfo prompt_;
  Needs recorded_;

  // Of the context that was begun last.
  std::optional<SharedPrefill> prefill_;
  std::optional<Session> uncompressed_;
  std::vector<Question> questions_;
};

}  // namespace kvpress::detail
