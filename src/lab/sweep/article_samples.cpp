#include "sweep/article_samples.hpp"

#include <deque>
#include <numeric>

#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr std::string_view paragraph_break = "\n\n";
constexpr int64_t short_answer_tokens = 32;
/// A context costs far more than a question, so a few of each go further than one of each.
constexpr int64_t questions_per_visit = 8;

Sample short_answer_sample(const Record& record) {
  return {.place = record.place,
          .task = record.find({"task"}) ? record.text({"task"}) : "squad",
          .question = fmt::format("\n\nAnswer from the text above in a few words. {}", trim(record.text({"question"}))),
          .answer_prefix = record.find({"answer_prefix"}) ? record.text({"answer_prefix"}) : "Answer:",
          .answers = answers_of(record),
          .max_new_tokens = max_new_tokens_of(record).value_or(short_answer_tokens),
          .matching = {.any = true}};
}

/// How many questions each context gives: up to a visit's from each in turn, and round again while more are wanted.
std::vector<int64_t> quotas_for(const std::vector<std::vector<Sample>>& contexts, int64_t count) {
  std::vector<int64_t> quotas(contexts.size());
  std::deque<size_t> waiting(contexts.size());
  std::iota(waiting.begin(), waiting.end(), 0);
  for (; count > 0 && !waiting.empty(); waiting.pop_front()) {
    const size_t next = waiting.front();
    const int64_t taken = std::min({questions_per_visit, count, std::ssize(contexts[next]) - quotas[next]});
    quotas[next] += taken;
    count -= taken;
    if (quotas[next] < std::ssize(contexts[next])) waiting.push_back(next);
  }
  return quotas;
}

}  // namespace

ArticleSamples::ArticleSamples(std::vector<SquadArticle> articles, const std::string& file) {
  bool has_questions = false;
  for (SquadArticle& article : articles) {
    std::vector<Paragraph>& paragraphs = articles_.emplace_back();
    for (SquadParagraph& paragraph : article) {
      unanswerable_ += static_cast<int64_t>(std::erase_if(paragraph.questions, is_unanswerable));
      has_questions = has_questions || !paragraph.questions.empty();
      paragraphs.push_back({std::move(paragraph.text), {}});
      std::ranges::transform(paragraph.questions, std::back_inserter(paragraphs.back().questions), short_answer_sample);
    }
  }
  if (!has_questions) fail("{} has no question with an answer", file);
}

std::vector<std::vector<Sample>> ArticleSamples::by_context(const Pipeline& pipeline,
                                                            std::optional<int64_t> context_tokens) const {
  const int64_t opening = context_tokens ? std::ssize(pipeline.context_tokens("x")) : 0;
  std::vector<std::vector<Sample>> contexts;
  for (const std::vector<Paragraph>& article : articles_) {
    std::shared_ptr<std::string> text;
    int64_t tokens = 0;
    for (const Paragraph& paragraph : article) {
      const std::string continued = std::string(paragraph_break) + paragraph.text;
      const int64_t added = context_tokens ? std::ssize(pipeline.tokenizer().encode(continued)) : 0;
      if (!text || (context_tokens && tokens + added > *context_tokens)) {
        text = std::make_shared<std::string>(paragraph.text);
        tokens = opening;
        contexts.emplace_back();
      } else {
        *text += continued;
      }
      tokens += added;
      for (const Sample& question : paragraph.questions) contexts.back().emplace_back(question).context = text;
    }
  }
  return contexts;
}

std::vector<Sample> ArticleSamples::choose(const Pipeline& pipeline, std::optional<int64_t> context_tokens,
                                           std::optional<int64_t> count) const {
  std::vector<std::vector<Sample>> contexts = by_context(pipeline, context_tokens);
  const std::vector<int64_t> quotas = quotas_for(contexts, count.value_or(std::numeric_limits<int64_t>::max()));
  std::vector<Sample> samples;
  for (size_t c = 0; c < contexts.size(); ++c) {
    for (int64_t i = 0; i < quotas[c]; ++i)
      samples.push_back(std::move(contexts[c][i * std::ssize(contexts[c]) / quotas[c]]));
  }
  return samples;
}

}  // namespace kvpress::detail
