#pragma once

#include "server/mailbox.hpp"
#include "server/next_turns.hpp"
#include "text/reply_splitter.hpp"

namespace kvpress::server {

// The two forms in which OpenAI's API gives log-probabilities. A NaN stands for none, as a prompt's first token has.
OrderedJson chat_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> tokens);
/// `text_offset` is where the first token starts, in characters, and is moved past the last.
OrderedJson completion_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> tokens, int64_t& text_offset);

/// The reply to an order, in OpenAI's form. It takes the engine's updates, and gives them out as chunks or at the end.
class Completion {
 public:
  Completion(std::shared_ptr<const Order> order, Tokenizer tokenizer, std::string model_name);

  /// Throws the update's failure, if it is one.
  void add(Update update);
  bool is_finished() const { return finished_choices_ == std::ssize(choices_); }

  /// For a stream: what has been added since the last call.
  std::vector<OrderedJson> take_chunks();
  /// Otherwise, once it is finished.
  OrderedJson take_whole();

  const Order& order() const { return *order_; }
  /// Once a chat's only reply has all been given out.
  std::optional<AnsweredChat> answered_chat() const;
  OrderedJson usage() const;

 private:
  struct ReplyParts {
    std::string reasoning;
    std::string content;
    std::vector<ToolCall> calls;
  };

  struct Choice {
    detail::ReplySplitter splitter;
    ReplyParts parts;                 ///< Not yet given out
    std::vector<ScoredToken> tokens;  ///< Likewise
    std::optional<Update::End> end;
    bool has_begun = false;
    bool has_news = false;
    bool was_given_out = false;
    Message given_out{"assistant"};
    int64_t text_offset = 0;
  };

  bool is_chat() const { return order_->endpoint == Endpoint::chat; }
  void add_echo(Choice& choice, Update& first) const;
  void add_text(Choice& choice, const Update& update) const;
  OrderedJson take_choice(int64_t index);
  OrderedJson take_message(Choice& choice) const;
  OrderedJson envelope(OrderedJson choices) const;

  std::shared_ptr<const Order> order_;
  Tokenizer tokenizer_;
  std::string model_name_;
  std::string id_;
  int64_t created_;
  std::vector<Choice> choices_;
  int64_t finished_choices_ = 0;
  int64_t generated_tokens_ = 0;
  std::vector<std::string> warnings_;
};

}  // namespace kvpress::server
