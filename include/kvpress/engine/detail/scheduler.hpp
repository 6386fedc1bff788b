#pragma once

#include <deque>
#include <functional>
#include <kvpress/engine/detail/byte_ledger.hpp>
#include <vector>

namespace kvpress::detail {

/// Decides which requests run, and what each does in a step. It knows them only by numbers, and knows no model.
///
/// Requests, whose numbers rise, are admitted in order, so a large one is never starved, and each with all the bytes
/// that it will need at its peak, so none is ever preempted. But a long prompt takes no place until it can be fed. It
/// waits for its turn unless it is much shorter than all that are being fed, and short ones pass it meanwhile.
class Scheduler {
 public:
  using Id = int64_t;

  struct Limits {
    int64_t requests = 1;
    int64_t bytes = 0;           ///< 0 for no limit
    int64_t prefill_tokens = 0;  ///< In a step; 0 for no limit
  };

  struct Demand {
    int64_t own_bytes = 0;
    std::vector<SharedBlock> shared;
    int64_t prompt_tokens = 0;

    int64_t total_bytes() const { return own_bytes + ByteLedger().cost(shared); }
  };

  struct Prefill {
    Id request;
    int64_t tokens;  ///< It feeds chunks until it has fed this many.

    bool operator==(const Prefill&) const = default;
  };

  struct Plan {
    std::vector<Id> too_large;  ///< They would not fit even alone. The caller removes them.
    std::vector<Id> admitted;
    std::vector<Id> decode;
    std::vector<Prefill> prefill;
  };

  explicit Scheduler(Limits limits) : limits_(limits) {}

  /// `prompt_tokens` is as far as is known now.
  void enqueue(Id request, int64_t prompt_tokens) { waiting_.push_back({request, prompt_tokens}); }
  /// Frees its place and its bytes.
  void remove(Id request);
  /// Replaces a running request's demand, unless that would take more bytes.
  void lower_demand(Id request, Demand demand);
  /// For a request that is about to hold `total_bytes`, `blocks` among them. If that is more than it has reserved, it
  /// gets the rest from what is free. Returns false if that is not enough.
  bool cover(Id request, int64_t total_bytes, std::span<const SharedBlock> blocks);
  /// Between allocations, when it is known what a request holds. Until the next call, that counts as the most that
  /// cover() has been asked for.
  void set_held(Id request, int64_t total_bytes, std::span<const SharedBlock> blocks);
  /// After it has been fed. With none left, it decodes.
  void set_prompt_tokens_left(Id request, int64_t tokens);

  /// `demand_of` is asked when a request's turn comes, as what it can share may have changed while it waited.
  Plan plan(const std::function<Demand(Id)>& demand_of);

  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t running() const { return std::ssize(running_); }
  int64_t reserved_bytes() const { return own_bytes_ + shared_.bytes(); }
  /// The part of that which is in use. The rest may hold what can be dropped at any time.
  int64_t held_bytes() const;
  const ByteLedger& shared() const { return shared_; }

 private:
  struct Waiting {
    Id id;
    int64_t prompt_tokens;
  };

  /// A long prompt whose turn has come, but not its bytes.
  struct Blocked {
    Id id;
    int64_t bytes;
  };

  struct Running {
    Id id;
    Demand demand;
    int64_t held_bytes = 0;  ///< Without demand.shared
    int64_t fed_at = 0;      ///< On `clock_`
    bool came_long = false;  ///< Until its prompt ends, a later one may have the same spans to gain.

    int64_t own_part(int64_t total_bytes, std::span<const SharedBlock> blocks) const;
  };

  int64_t step_tokens() const;
  bool is_long(int64_t prompt_tokens) const { return prompt_tokens > step_tokens() / 2; }
  bool must_wait_for_turn(int64_t prompt_tokens) const;
  /// Whether with `demand`, those that have passed `blocked` could keep it waiting after all earlier ones have ended.
  bool delays(const Demand& demand, const Blocked& blocked) const;
  int64_t reserved_with(const Demand& demand) const;
  void reserve(const Demand& demand);
  void release(const Demand& demand);
  /// Of its shared blocks, those that are no longer among `blocks`, as the request has replaced them.
  void release_unused(Demand& demand, std::span<const SharedBlock> blocks);
  void admit(const std::function<Demand(Id)>& demand_of, Plan& plan);

  Limits limits_;
  std::deque<Waiting> waiting_;
  std::vector<Running> running_;  ///< In the order of admission
  int64_t clock_ = 0;
  int64_t own_bytes_ = 0;
  ByteLedger shared_;
};

}  // namespace kvpress::detail
