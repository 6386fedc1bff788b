#pragma once

#include <kvpress/text/tokenizer.hpp>

namespace kvpress::detail {

/// Turns an answer's tokens into text that ends before the first stop string. It holds back what may be the start of
/// one, so that nothing it has released is ever taken back.
class AnswerText {
 public:
  AnswerText(Tokenizer tokenizer, std::vector<std::string> stop, bool continues_text)
      : stream_(std::move(tokenizer)), stop_(std::move(stop)) {
    if (continues_text) stream_.continue_text();
  }

  /// Both return the text that is now certain.
  std::string push(TokenId token) { return release(stream_.push(token), /*more_may_come=*/true); }
  std::string finish() { return release(stream_.finish(), /*more_may_come=*/false); }

  bool has_stopped() const { return has_stopped_; }

 private:
  std::string release(std::string_view piece, bool more_may_come);
  bool starts_stop_string(std::string_view text) const;

  TextStream stream_;
  std::vector<std::string> stop_;
  std::string held_;
  bool has_stopped_ = false;
};

}  // namespace kvpress::detail
