#pragma once

#include <kvpress/engine/generation.hpp>
#include <variant>

namespace kvpress {

/// An engine numbers its requests from 0, in the order of submit().
using RequestId = int64_t;

struct EngineOptions {
  /// The most requests that run at once. Up to 16, the CPU gives each the very bits that it would get alone.
  int64_t batch_size = 16;
  /// For requests that name none; 0 feeds each span whole. Where chunks end has a say in what a press keeps.
  int64_t prefill_chunk = 512;
  /// The prompt tokens that one step() aims to feed, and so how long others wait for their next token. 0 for no limit.
  int64_t prefill_tokens_per_step = 512;
  /// The bytes that the caches of running requests and the stored prefixes never pass together, with what they share
  /// counted once. A request waits until its peak fits. 0 for no limit.
  int64_t cache_limit = 0;
  /// The most bytes of compressed prefixes to keep for later requests. 0 keeps none. Presses count as equal if their
  /// specs are, so all that decides what a press keeps must be among its options.
  int64_t prefix_bytes = int64_t{1} << 30;
  /// If given, a prefix that has to leave memory goes here, where later engines find it too.
  std::filesystem::path prefix_folder;
  /// Beyond this, the folder's least recently used prefixes are removed.
  int64_t prefix_folder_bytes = int64_t{16} << 30;
  /// Hears of files in that folder that cannot be written or read. They fail no request.
  std::function<void(const std::string& message)> on_warning;
  /// For the step() that takes a function: how long a prefill runs at least before it lets others go on.
  double prefill_slice_seconds = 0.05;
};

/// What a step has to say of one request. Each request ends with exactly one Finished or Failed.
struct Event {
  struct Token {
    TokenId id;
    float logprob;
  };
  struct Finished {
    Answer answer;
  };
  struct Failed {
    std::exception_ptr error;
    std::string message;
  };

  RequestId request = 0;
  std::variant<Token, Finished, Failed> what;
  /// What this adds to the answer's text. What may turn out to start a stop string comes later.
  std::string text;
};

struct EngineStats {
  int64_t waiting = 0;
  int64_t running = 0;
  int64_t reserved_bytes = 0;  ///< For the peaks of the running requests
  int64_t prefix_bytes = 0;
  int64_t cache_bytes = 0;  ///< What EngineOptions::cache_limit bounds. Without a limit it is not counted.
  int64_t prefix_folder_bytes = 0;
  int64_t prefix_folder_loads = 0;  ///< Since the engine was made
};

/// Serves many requests from one model, a step at a time. Their presses and cache types may differ, and a failure or a
/// cancel costs only its own request. One thread calls step(); any thread may call the rest.
class Engine {
 public:
  explicit Engine(Model model, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Throws at once if the request is not valid, or cannot fit its session's own cache limit.
  RequestId submit(GenerationRequest request);
  /// The request finishes in the next step, with the text that it has. One that has ended is left alone.
  void cancel(RequestId request);

  /// Gives every decoding request its next token, and feeds some of the prompts that wait.
  std::vector<Event> step();
  /// The same for a caller whose users wait for tokens. Events come as they happen, and a long prefill pauses between
  /// layers to give up to half of the time to other answers and to short prompts. `on_event` must not throw.
  void step(const std::function<void(Event)>& on_event);

  /// Writes the prefixes that are in memory to EngineOptions::prefix_folder, if there is one. Only the thread that
  /// steps may call it.
  void save_prefixes();

  /// Whether every request has had its last event.
  bool is_idle() const;
  EngineStats stats() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace kvpress
