#include "pipeline/evaluation/samples.hpp"

#include "core/fail.hpp"
#include "pipeline/data/references.hpp"

namespace kvpress::detail {

double Sample::score(std::string_view reply) const { return substring_score(task, answers, reply); }

std::vector<Sample> read_samples(const std::filesystem::path& file) {
  std::vector<Sample> samples;
  for (const Record& record : read_records(file)) {
    Sample sample{.place = record.place,
                  .task = record.text_or_empty({"task"}),
                  .context = record.text({"context", "input"}),
                  .question = record.text_or_empty({"question"}),
                  .answer_prefix = record.text_or_empty({"answer_prefix"}),
                  .answers = as_texts(record.find({"answer", "answers", "outputs"}).json())};
    if (sample.answers.empty()) fail("{}: answer is an empty list", record.place);
    if (const Field limit = record.find({"max_new_tokens"})) {
      const Json number = limit.is_text() ? parse_json(limit.text(), record.place + ", max_new_tokens") : limit.json();
      sample.max_new_tokens = Field(number, record.place + ", max_new_tokens").integer(1);
    }
    samples.push_back(std::move(sample));
  }
  return samples;
}

std::vector<Sample> text_samples(const Pipeline& pipeline, std::string_view text, int64_t context_tokens,
                                 int64_t predicted_tokens, int64_t count) {
  const std::vector<TokenId> opening = pipeline.tokenizer().encode(pipeline.chat().bos_token());
  const std::vector<TokenId> tokens = pipeline.tokenizer().encode(text);
  if (tokens.size() < 4) fail("the text has only {} tokens, too few for perplexity", tokens.size());
  const int64_t window = std::min(std::ssize(tokens), context_tokens + predicted_tokens);
  const int64_t predicted =
      window < context_tokens + predicted_tokens ? std::min(predicted_tokens, window / 2) : predicted_tokens;
  std::vector<Sample> samples;
  for (auto first = tokens.begin(); tokens.end() - first >= window && std::ssize(samples) < count; first += window) {
    Sample sample{.place = fmt::format("window {}", samples.size() + 1),
                  .task = "perplexity",
                  .max_new_tokens = predicted,
                  .text_before = opening};
    sample.text_before.insert(sample.text_before.end(), first, first + window - predicted);
    sample.text_after.assign(first + window - predicted, first + window);
    samples.push_back(std::move(sample));
  }
  return samples;
}

}  // namespace kvpress::detail
