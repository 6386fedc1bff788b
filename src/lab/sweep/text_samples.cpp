#include "core/fail.hpp"
#include "prompt/prompt_encoder.hpp"
#include "sweep/samples.hpp"

namespace kvpress::detail {

std::vector<Sample> text_samples(const Pipeline& pipeline, std::string_view text, int64_t context_tokens,
                                 int64_t predicted_tokens, int64_t count) {
  const std::vector<TokenId> opening = pipeline.tokenizer().encode(pipeline.chat().bos_token());
  const PromptEncoder encoder(pipeline, /*uses_template=*/false);
  const std::vector<TokenId> tokens = encoder.encode(encoder.protect(text));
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
