#pragma once

#include <condition_variable>
#include <kvpress/core/token.hpp>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace kvpress::server {

struct ScoredToken {
  TokenId id = 0;
  float logprob = 0;
  std::vector<ScoredToken> likeliest;  ///< What might have stood in its place, the best first
};

/// What an engine has to say of one of a request's choices.
struct Update {
  struct End {
    bool stopped = false;
    int64_t cached_tokens = 0;
    std::vector<std::string> warnings;
  };

  int64_t choice = 0;
  std::vector<ScoredToken> prompt;  ///< From its second token on. They come with the answer's first, if asked for.
  std::optional<ScoredToken> token;
  std::string text;
  std::optional<End> end;
  std::exception_ptr failure;
};

/// Carries updates from the engine's thread, which never waits, to a connection's. An answer's length bounds it.
class Mailbox {
 public:
  void post(Update update) {
    const std::scoped_lock lock(mutex_);
    updates_.push_back(std::move(update));
    has_updates_.notify_one();
  }

  /// All that have come. It waits up to `patience` for the first.
  std::vector<Update> take(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    has_updates_.wait_for(lock, patience, [&] { return !updates_.empty(); });
    return std::exchange(updates_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable has_updates_;
  std::vector<Update> updates_;
};

}  // namespace kvpress::server
