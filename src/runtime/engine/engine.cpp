#include <ATen/ATen.h>

#include <kvpress/engine/engine.hpp>
#include <mutex>

#include "core/error_message.hpp"
#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "engine/sequence.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::message_of;
using detail::Scheduler;
using detail::Sequence;

Scheduler::Limits checked_limits(const EngineOptions& options) {
  if (options.batch_size < 1) fail("the batch size must be at least 1, but got {}", options.batch_size);
  const int64_t least = std::min({options.prefill_chunk, options.prefill_tokens_per_step, options.cache_limit,
                                  options.prefix_bytes, options.prefix_folder_bytes});
  if (least < 0 || !(options.prefill_slice_seconds >= 0)) fail("an engine's limits cannot be negative");
  return {
      .requests = options.batch_size, .bytes = options.cache_limit, .prefill_tokens = options.prefill_tokens_per_step};
}

std::optional<detail::PrefixFolder> open_prefix_folder(const Model& model, const EngineOptions& options) {
  if (options.prefix_folder.empty()) return std::nullopt;
  return detail::PrefixFolder(options.prefix_folder, options.prefix_folder_bytes, model.info(), options.on_warning);
}

}  // namespace

class Engine::Loop {
 public:
  Loop(Model model, const EngineOptions& options)
      : model_(std::move(model)),
        options_(options),
        scheduler_(checked_limits(options)),
        prefixes_(open_prefix_folder(model_, options)) {
    publish();
  }

  RequestId submit(GenerationRequest request) {
    auto sequence = std::make_unique<Sequence>(model_, std::move(request), options_.prefill_chunk);
    const std::scoped_lock lock(mutex_);
    inbox_.submitted.emplace_back(next_id_, std::move(sequence));
    return next_id_++;
  }

  void cancel(RequestId request) {
    const std::scoped_lock lock(mutex_);
    inbox_.cancelled.push_back(request);
  }

  EngineStats stats() const {
    const std::scoped_lock lock(mutex_);
    EngineStats now = stats_;
    now.waiting += std::ssize(inbox_.submitted);
    return now;
  }

  /// Returns the events unless `on_event` takes them.
  std::vector<Event> step(std::function<void(Event)> on_event) {
    on_event_ = std::move(on_event);
    take_turn();
    return std::exchange(events_, {});
  }

  void save_prefixes() {
    prefixes_.save_all();
    publish();
  }

 private:
  struct Inbox {
    std::vector<std::pair<RequestId, std::unique_ptr<Sequence>>> submitted;
    std::vector<RequestId> cancelled;
  };

  void take_turn() {
    read_inbox();
    const Scheduler::Plan plan = scheduler_.plan([&](RequestId id) { return first_demand(*sequences_.at(id)); });
    admit(plan);
    decode(plan.decode);
    for (const Scheduler::Prefill& turn : plan.prefill) {
      if (!may_feed(turn)) continue;
      publish();
      prefill(turn);
    }
    publish();
  }

  bool is_too_large(const Scheduler::Demand& demand) const {
    return options_.cache_limit > 0 && demand.total_bytes() > options_.cache_limit;
  }

  Scheduler::Demand first_demand(Sequence& sequence) {
    Scheduler::Demand demand = sequence.demand(prefixes_);
    while (is_too_large(demand) && sequence.reserve_less()) demand = sequence.demand(prefixes_);
    // Parts that are shared and then copied count twice, so a prefix can cost more than it saves.
    if (is_too_large(demand) && sequence.do_without_prefixes()) demand = sequence.demand(prefixes_);
    sequence.plan_load(prefixes_, options_.cache_limit, demand);
    return demand;
  }

  bool is_being_fed(RequestId id) const { return std::ranges::count(being_fed_, id) > 0; }

  /// While a prompt is paused, a short one may be fed. While that is paused too, none may.
  bool may_feed(const Scheduler::Prefill& turn) const {
    if (being_fed_.empty()) return true;
    return being_fed_.size() == 1 && !is_being_fed(turn.request) && turn.tokens <= options_.prefill_tokens_per_step / 2;
  }

  /// Takes a turn for the others, once the prefill that pauses has run as long as the last such turn took.
  Pause make_pause() {
    if (!on_event_) return {};
    return [this, watch = detail::Stopwatch(), due = options_.prefill_slice_seconds]() mutable {
      const double start = watch.seconds();
      if (start < due) return;
      take_turn();
      const double end = watch.seconds();
      due = end + std::max(end - start, options_.prefill_slice_seconds);
    };
  }

  void read_inbox() {
    Inbox inbox;
    {
      const std::scoped_lock lock(mutex_);
      std::swap(inbox, inbox_);
      stats_.waiting += std::ssize(inbox.submitted);
    }
    for (auto& [id, sequence] : inbox.submitted) {
      sequences_.emplace(id, std::move(sequence));
      attend_to(id, [&](Sequence& arrived) {
        if (arrived.is_finished()) return;
        const Scheduler::Demand demand = first_demand(arrived);
        if (is_too_large(demand)) refuse_as_too_large(arrived);
        scheduler_.enqueue(id, demand.prompt_tokens);
      });
    }
    for (const auto& [id, sequence] : sequences_) {
      if (sequence->wants_cancel()) inbox.cancelled.push_back(id);
    }
    for (const RequestId id : inbox.cancelled) {
      if (is_being_fed(id)) {
        cancel(id);  // Its pass must end first.
      } else {
        attend_to(id, [](Sequence& sequence) { sequence.cancel(); });
      }
    }
  }

  void refuse_as_too_large(const Sequence& sequence) {
    fail<OverCacheLimit>("the request needs about {} bytes of cache, which is above the engine's limit of {}",
                         sequence.demand(prefixes_).total_bytes(), options_.cache_limit);
  }

  void admit(const Scheduler::Plan& plan) {
    for (const RequestId id : plan.too_large) attend_to(id, [&](Sequence& sequence) { refuse_as_too_large(sequence); });
    // All take the prefixes that they were admitted with, before any is dropped for another's sake.
    for (const RequestId id : plan.admitted)
      attend_to(id, [&](Sequence& sequence) { sequence.take_prefix(prefixes_); });
    for (const RequestId id : plan.admitted) {
      attend_to(id, [&](Sequence& sequence) {
        if (options_.cache_limit > 0) sequence.set_grant(std::bind_front(&Loop::grant, this, id));
        recount(id, sequence);
        if (prefixes_.folder() && sequence.load_prefix(*prefixes_.folder())) after_span(id, sequence);
        scheduler_.set_prompt_tokens_left(id, sequence.prompt_tokens_left());
      });
    }
  }

  void recount(RequestId id, const Sequence& sequence) {
    if (options_.cache_limit > 0) scheduler_.set_held(id, sequence.cache_bytes(), sequence.blocks());
    trim_prefixes();
  }

  /// A reservation is only an estimate, so every allocation is held against it.
  bool grant(RequestId id, int64_t total_bytes, std::span<const SharedBlock> blocks) {
    const auto held = [this] { return std::pair(scheduler_.held_bytes(), scheduler_.shared().bytes()); };
    const auto before = held();
    const bool is_covered = scheduler_.cover(id, total_bytes, blocks);
    if (held() != before) trim_prefixes();
    return is_covered;
  }

  /// Every member takes its memory before any cache changes, so one that has none is left out and harms no other.
  void decode(std::span<const RequestId> ids) {
    const detail::Stopwatch watch;
    std::vector<RequestId> members;
    std::vector<Model::Feed> batch;
    std::vector<detail::TokenRequest> requests;
    for (const RequestId id : ids) {
      attend_to(id, [&](Sequence& sequence) {
        const std::optional<Model::Feed> feed = sequence.prepare_token();
        if (!feed) return;
        members.push_back(id);
        batch.push_back(*feed);
        requests.push_back(sequence.token_request());
      });
    }
    if (batch.empty()) return;
    std::vector<detail::NextToken> next;
    try {
      next = detail::Forward::next_tokens(model_, batch, requests);
    } catch (...) {  // What fails for the whole batch, such as a device
      next.assign(batch.size(), {.failure = std::current_exception()});
    }
    for (size_t row = 0; row < members.size(); ++row)
      attempt(members[row], [&](Sequence& sequence) { report(members[row], sequence.accept(next[row])); });
    const double seconds = watch.seconds();
    for (const RequestId id : members) {
      attend_to(id, [&](Sequence& sequence) {
        sequence.add_decode_seconds(seconds);
        scheduler_.set_prompt_tokens_left(id, sequence.prompt_tokens_left());  // It may have started over.
      });
    }
  }

  void prefill(const Scheduler::Prefill& turn) {
    const Pause pause = make_pause();
    being_fed_.push_back(turn.request);
    attend_to(turn.request, [&](Sequence& sequence) {
      for (int64_t fed = 0; fed < turn.tokens && sequence.prompt_tokens_left() > 0;) {
        Sequence::Advance advance = sequence.advance_prompt(prefixes_, pause);
        fed += advance.tokens;
        if (advance.token) report(turn.request, std::move(*advance.token));
        if (advance.sealed_span) after_span(turn.request, sequence);
      }
      scheduler_.set_prompt_tokens_left(turn.request, sequence.prompt_tokens_left());
    });
    being_fed_.pop_back();
  }

  /// The span's bytes are now known, and shared with the store, so the request may need less than it has reserved.
  void after_span(RequestId id, Sequence& sequence) {
    if (options_.prefix_bytes > 0) sequence.store_prefix(prefixes_);
    if (options_.cache_limit > 0) {
      sequence.take_prefix(prefixes_);
      scheduler_.lower_demand(id, sequence.demand(prefixes_));
    }
    recount(id, sequence);
  }

  /// Does `work` for a request that has not ended. If that throws, the request fails.
  void attempt(RequestId id, const std::function<void(Sequence&)>& work) {
    const auto found = sequences_.find(id);
    if (found == sequences_.end()) return;
    try {
      work(*found->second);
    } catch (...) {
      end(id, {.what = Event::Failed{std::current_exception(), message_of(std::current_exception())}});
    }
  }

  /// The same, and then ends the request if it is finished.
  void attend_to(RequestId id, const std::function<void(Sequence&)>& work) {
    attempt(id, [&](Sequence& sequence) {
      work(sequence);
      if (sequence.is_finished()) end(id, sequence.finish());
    });
  }

  void end(RequestId id, Event last) {
    report(id, std::move(last));
    scheduler_.remove(id);
    sequences_.erase(id);
  }

  void report(RequestId id, Event event) {
    event.request = id;
    events_.push_back(std::move(event));
  }

  /// Prefixes may stay in bytes that are reserved, until those are needed.
  void trim_prefixes() {
    prefixes_.trim(options_.prefix_bytes);
    if (options_.cache_limit > 0) prefixes_.trim(options_.cache_limit - scheduler_.held_bytes(), scheduler_.shared());
  }

  /// The figures first, so that they agree with an event by the time it arrives.
  void publish() {
    EngineStats now{.waiting = scheduler_.waiting(),
                    .running = scheduler_.running(),
                    .reserved_bytes = scheduler_.reserved_bytes(),
                    .prefix_bytes = prefixes_.bytes()};
    if (options_.cache_limit > 0)
      now.cache_bytes = scheduler_.held_bytes() + prefixes_.bytes_beyond(scheduler_.shared());
    if (const std::optional<detail::PrefixFolder>& folder = prefixes_.folder()) {
      now.prefix_folder_bytes = folder->bytes();
      now.prefix_folder_loads = folder->loads();
    }
    {
      const std::scoped_lock lock(mutex_);
      stats_ = now;
    }
    if (!on_event_) return;
    for (Event& event : std::exchange(events_, {})) on_event_(std::move(event));
  }

  const Model model_;
  const EngineOptions options_;

  // Any thread's.
  mutable std::mutex mutex_;
  Inbox inbox_;
  RequestId next_id_ = 0;
  EngineStats stats_;

  // The stepping thread's.
  Scheduler scheduler_;
  detail::PrefixStore prefixes_;
  std::map<RequestId, std::unique_ptr<Sequence>> sequences_;
  std::vector<Event> events_;
  std::function<void(Event)> on_event_;  ///< Of the step under way, if it has one
  std::vector<RequestId> being_fed_;     ///< The last is in a pass, and any other has paused for it.
};

Engine::Engine(Model model, const EngineOptions& options) : loop_(std::make_unique<Loop>(std::move(model), options)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

RequestId Engine::submit(GenerationRequest request) { return loop_->submit(std::move(request)); }
void Engine::cancel(RequestId request) { loop_->cancel(request); }
std::vector<Event> Engine::step() { return loop_->step({}); }
void Engine::step(const std::function<void(Event)>& on_event) {
  if (!on_event) fail("step() needs a function to give its events to");
  loop_->step(on_event);
}
void Engine::save_prefixes() { loop_->save_prefixes(); }
EngineStats Engine::stats() const { return loop_->stats(); }

bool Engine::is_idle() const {
  const EngineStats now = stats();
  return now.waiting + now.running == 0;
}

}  // namespace kvpress
