#pragma once

#include "data/squad.hpp"
#include "sweep/samples.hpp"

namespace kvpress::detail {

/// Makes samples of a file in SQuAD's format: a whole article as the context, and a request for a short answer.
class ArticleSamples {
 public:
  /// Checks every question, and throws unless one has an answer.
  ArticleSamples(std::vector<SquadArticle> articles, const std::string& file);

  /// The questions that are left out.
  int64_t unanswerable() const { return unanswerable_; }

  /// An article of more than `context_tokens` is cut between paragraphs. `count` takes some questions from each of the
  /// first contexts, evenly from its start to its end.
  std::vector<Sample> choose(const Pipeline& pipeline, std::optional<int64_t> context_tokens,
                             std::optional<int64_t> count) const;

 private:
  struct Paragraph {
    std::string text;
    std::vector<Sample> questions;  ///< Still without their context
  };

  std::vector<std::vector<Sample>> by_context(const Pipeline& pipeline, std::optional<int64_t> context_tokens) const;

  std::vector<std::vector<Paragraph>> articles_;
  int64_t unanswerable_ = 0;
};

}  // namespace kvpress::detail
