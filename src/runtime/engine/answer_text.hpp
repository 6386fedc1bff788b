#pragma once

#include <kvpress/engine/generation.hpp>

#include "text/reply_splitter.hpp"

namespace kvpress::detail {

/// Turns an answer's tokens into text that ends before the first stop string. It holds back what may be the start of
/// one, so that nothing it has released is ever taken back.
class AnswerText {
 public:
  AnswerText(const Tokenizer& tokenizer, std::span<const std::string> stop, const ReplyForm& form);

  /// Both return the text that is now certain.
  std::string push(TokenId token);
  std::string finish();

  bool has_stopped() const { return has_stopped_; }

 private:
  /// The text that is held back as some stop strings see it, with other bytes blanked.
  struct View {
    std::vector<std::string> stop;
    std::string text;

    size_t first_stop() const;
    /// How much of `text` can start none.
    size_t certain() const;
  };

  bool bears_on_stops(std::string_view special_token) const;
  std::string release(std::string_view piece, bool is_shown, bool more_may_come);

  Tokenizer tokenizer_;
  TextStream stream_;
  bool shows_tags_;
  std::optional<ReplySplitter> splitter_;
  // These three start at the same place.
  std::string shown_;
  View whole_;
  View content_;  ///< It ends where the splitter has come to.
  bool has_stopped_ = false;
};

}  // namespace kvpress::detail
