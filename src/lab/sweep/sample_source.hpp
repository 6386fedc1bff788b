#pragma once

#include "core/notify.hpp"
#include "sweep/article_samples.hpp"

namespace kvpress::detail {

/// Where the samples of an evaluation come from: a file of records, synthetic tasks, or a text to predict.
struct SampleSource {
  static constexpr int64_t default_context_tokens = 2048;
  static constexpr int64_t default_distractors = 8;

  std::string data;
  std::string encoding;
  std::string mode;  ///< If given, the data are problems of this kind.
  std::vector<std::string> tasks;
  /// Of each synthetic sample or window of text, or the most of an article
  std::optional<int64_t> context_tokens;
  std::optional<int64_t> count;           ///< For each task, or the most to take from the data
  std::optional<int64_t> max_new_tokens;  ///< In place of each sample's own
  std::optional<int64_t> distractors;     ///< In each synthetic sample
  std::string haystack;                   ///< A text to take the place of their filler
  bool plain_rows = false;                ///< SQuAD's flat rows are asked as they stand, like any others.
  bool resumes = false;  ///< A folder has results on the data, whose ambiguous references keep their plain reading.
  /// The counts that a folder has had, rising. Their samples keep their places, and more come after them.
  std::vector<int64_t> earlier_counts;
  /// For a text, which may come from elsewhere than a file.
  std::function<std::string(const std::string& data, const std::string& encoding)> read_text;
};

/// A source's data, which is read and checked before there is a model to make samples for.
class SampleData {
 public:
  explicit SampleData(SampleSource source);

  bool is_text() const { return is_text_; }
  bool is_generated() const { return source_.data.empty(); }
  bool has_articles() const { return articles_.has_value(); }
  bool has_problems() const { return !rows_.empty() && rows_.front().problem; }
  /// The one to predict.
  const std::string& text() const { return text_; }

  std::vector<Sample> samples(const Pipeline& pipeline, uint64_t seed, const Notify& note) const;
  OrderedJson settings(size_t samples) const;

 private:
  void read_file();
  /// From the file.
  std::vector<Sample> draw(const Pipeline& pipeline, std::optional<int64_t> wanted) const;
  /// Those of the tasks, in the stages in which the folder grew.
  std::vector<Sample> generate(const Pipeline& pipeline, uint64_t seed) const;
  std::vector<Sample> with_token_limit(std::vector<Sample> samples) const;
  /// Of the earlier counts, those below that of `samples` in all.
  std::vector<int64_t> smaller_counts(size_t samples) const;
  int64_t context_tokens() const { return source_.context_tokens.value_or(SampleSource::default_context_tokens); }
  int64_t distractors() const { return source_.distractors.value_or(SampleSource::default_distractors); }

  SampleSource source_;
  bool is_text_ = false;
  bool has_plain_squad_rows_ = false;
  std::string text_;
  std::vector<std::string> haystack_;
  std::vector<Sample> rows_;
  std::optional<ArticleSamples> articles_;
};

}  // namespace kvpress::detail
