#include "auto/exam.hpp"

#include <set>

namespace kvpress::fitting {
namespace {

struct QuestionForm {
  std::string_view opening;
  std::string_view ending;
};

/// None is worded as a probe is.
constexpr std::array<QuestionForm, 4> question_forms{{{"\n\nWho or what is meant by", "? Be brief."},
                                                      {"\n\nWhen and where was it that", "?"},
                                                      {"\n\nGive the exact detail that goes with", "."},
                                                      {"\n\nWhy, or how many:", "? A short reply, please."}}};

/// For each token of `text`, how many different ones follow it there.
std::vector<size_t> branchings(std::span<const TokenId> text) {
  std::map<TokenId, std::set<TokenId>> followers;
  for (size_t i = 1; i < text.size(); ++i) followers[text[i - 1]].insert(text[i]);
  std::vector<size_t> counts;
  counts.reserve(text.size());
  for (const TokenId token : text) counts.push_back(followers[token].size());
  return counts;
}

}  // namespace

std::vector<std::vector<TokenId>> exam_questions(const PromptInfo& prompt, std::span<const TokenId> text,
                                                 int64_t questions) {
  const int64_t quoted_tokens = std::min<int64_t>(5, std::ssize(text));
  const int64_t cue_tokens = std::min<int64_t>(2, quoted_tokens);
  const std::vector<size_t> counts = branchings(text);
  const std::span<const size_t> by_first_token = std::span(counts).subspan(quoted_tokens - 1);
  const auto stretch = [&](int64_t i) { return by_first_token.begin() + std::ssize(by_first_token) * i / questions; };
  std::vector<std::vector<TokenId>> all;
  for (int64_t i = 0; i < questions; ++i) {
    const int64_t first = std::max_element(stretch(i), stretch(i + 1)) - by_first_token.begin();
    const std::span<const TokenId> quoted = text.subspan(first, quoted_tokens);
    const auto& [opening, ending] = question_forms[i % question_forms.size()];
    std::vector<TokenId>& question = all.emplace_back(request_tokens(prompt, opening, quoted, ending));
    question.insert(question.end(), quoted.end() - cue_tokens, quoted.end());
  }
  return all;
}

Exam::Exam(Runner& runner, TokenRange range, int64_t questions) : runner_(&runner) {
  constexpr int64_t answer_tokens = 14;
  // A template ends the model's turn as it ends the user's.
  const std::vector<TokenId>& closing = runner.prompt().closing;
  const std::optional<TokenId> stop = closing.empty() ? std::nullopt : std::optional(closing.front());
  held_out_ =
      runner.continue_each(exam_questions(runner.prompt(), text_in(runner, range), questions), answer_tokens, stop);
}

double Exam::loss_with(std::span<const Replacement> replacements) const {
  const std::vector<at::Tensor> logits = runner_->logits_with(replacements, held_out_);
  double sum = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    const at::Tensor reference = held_out_[i].logits.log_softmax(1);
    sum += (reference.exp() * (reference - logits[i].log_softmax(1))).sum(1).mean().item<double>();
  }
  if (!std::isfinite(sum))
    throw InputError("auto: the model's logits are not finite; a weight may be damaged, or float16 may overflow");
  return std::max(0.0, sum / static_cast<double>(logits.size()));
}

}  // namespace kvpress::fitting
