#pragma once

#include "core/stopwatch.hpp"
#include "server/mailbox.hpp"
#include "server/metrics.hpp"
#include "server/next_turns.hpp"
#include "server/server.hpp"

namespace kvpress::server {

/// Stands between the connections' threads and the one that steps the engine.
class Dispatcher {
 public:
  /// A request's answers, which are cancelled when this ends. The dispatcher runs until all tickets have.
  class Ticket {
   public:
    explicit Ticket(Dispatcher& dispatcher);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    Mailbox& mailbox() const { return *mailbox_; }

   private:
    friend class Dispatcher;
    Dispatcher& dispatcher_;
    std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
    std::stop_source cancel_;
  };

  /// What updates are to have beyond each new token's own log-probability.
  struct Scoring {
    int64_t likeliest = 0;
    bool prompt = false;
  };

  /// `options`, `orders` and `metrics` must outlive this.
  Dispatcher(const Model& model, const ServerOptions& options, const OrderReader& orders, Metrics& metrics);

  /// Throws unless so many answers could be taken now.
  void check_room(int64_t answers) const;
  /// Takes all of `choices`, or throws.
  void submit(const Ticket& ticket, std::vector<GenerationRequest> choices, Scoring scoring);
  /// When it is idle, it does the work that the chat's next turn will start with.
  void expect_next_turn(AnsweredChat chat);

  /// Steps the engine on this thread until the server should stop and all its answers are delivered.
  void run();

  int64_t capacity() const { return options_.engine.batch_size + options_.max_queue; }
  EngineStats stats() const { return engine_.stats(); }

 private:
  struct Recipient;

  void check_room_locked(int64_t answers) const;
  void step(const std::function<void(Event)>& on_event);
  /// Until that is done, or a request comes.
  void work_ahead(AnsweredChat chat);
  void deliver(Event event);

  const ServerOptions& options_;
  const OrderReader& orders_;
  Metrics& metrics_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<RequestId, std::shared_ptr<Recipient>> recipients_;
  NextTurns next_turns_;
  int64_t tickets_ = 0;
  bool has_failed_ = false;
  Engine engine_;
};

}  // namespace kvpress::server
