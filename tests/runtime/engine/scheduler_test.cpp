#include <kvpress/engine/detail/scheduler.hpp>
#include <map>
#include <random>
#include <set>

#include "support/errors.hpp"

using kvpress::SharedBlock;
using kvpress::detail::Scheduler;

namespace {

using Ids = std::vector<Scheduler::Id>;
using Prefills = std::vector<Scheduler::Prefill>;

struct Queue {
  Scheduler scheduler;
  std::map<Scheduler::Id, Scheduler::Demand> demands;

  void add(Scheduler::Demand demand) {
    scheduler.enqueue(std::ssize(demands), demand.prompt_tokens);
    demands.emplace(std::ssize(demands), std::move(demand));
  }

  Scheduler::Plan plan() {
    return scheduler.plan([&](Scheduler::Id id) { return demands.at(id); });
  }
};

SharedBlock block_of(int64_t bytes) { return {std::make_shared<char>(), bytes}; }

}  // namespace

TEST_CASE("requests are admitted in order, as their peaks fit") {
  Queue queue{Scheduler({.requests = 8, .bytes = 100})};
  for (const int64_t bytes : {60, 101, 50, 10}) queue.add({.own_bytes = bytes});
  const Scheduler::Plan first = queue.plan();
  CHECK(first.admitted == Ids{0});
  CHECK(first.too_large == Ids{1});
  CHECK(queue.plan().admitted.empty());
  queue.scheduler.remove(0);
  CHECK(queue.plan().admitted == Ids{2, 3});
  CHECK(queue.scheduler.reserved_bytes() == 60);
}

TEST_CASE("a shared context counts once, until its last request ends") {
  Queue queue{Scheduler({.requests = 3, .bytes = 100})};
  const SharedBlock context = block_of(70);
  for (int i = 0; i < 4; ++i) queue.add({.own_bytes = 5, .shared = {context}});
  CHECK(queue.plan().admitted == Ids{0, 1, 2});
  CHECK(queue.scheduler.reserved_bytes() == 85);
  for (const Scheduler::Id id : {3, 0, 1}) queue.scheduler.remove(id);
  CHECK(queue.scheduler.reserved_bytes() == 75);
  queue.scheduler.remove(2);
  CHECK(queue.scheduler.reserved_bytes() == 0);
}

TEST_CASE("a running request may lower its demand, and outgrow it only into free bytes") {
  Queue queue{Scheduler({.requests = 2, .bytes = 100})};
  for (const int64_t bytes : {90, 30}) queue.add({.own_bytes = bytes});
  CHECK(queue.plan().admitted == Ids{0});
  const std::vector<SharedBlock> sealed{block_of(50)};
  queue.scheduler.lower_demand(0, {.own_bytes = 41, .shared = sealed});
  CHECK(queue.scheduler.reserved_bytes() == 90);
  queue.scheduler.lower_demand(0, {.own_bytes = 10, .shared = sealed});
  CHECK(queue.plan().admitted == Ids{1});
  CHECK(queue.scheduler.cover(0, 70, sealed));
  CHECK(queue.scheduler.reserved_bytes() == 100);
  CHECK_FALSE(queue.scheduler.cover(0, 71, sealed));
  // A copy of what it shared is its own, and takes the place of that.
  CHECK_FALSE(queue.scheduler.cover(0, 71, {}));
  CHECK(queue.scheduler.cover(0, 70, {}));
  CHECK((queue.scheduler.reserved_bytes() == 100 && queue.scheduler.shared().bytes() == 0));
}

TEST_CASE("a step mixes decoding, one long prompt in turn, and the short prompts behind it") {
  Queue queue{Scheduler({.requests = 8, .prefill_tokens = 100})};
  for (const int64_t tokens : {0, 5000, 900, 30, 30, 20}) queue.add({.prompt_tokens = tokens});
  const Scheduler::Plan plan = queue.plan();
  CHECK(plan.decode == Ids{0});
  CHECK((plan.prefill == Prefills{{1, 100}, {3, 30}, {5, 20}}));
  queue.scheduler.set_prompt_tokens_left(1, 4900);
  CHECK(queue.plan().prefill.at(0) == Scheduler::Prefill{2, 100});
}

TEST_CASE("documents take no places while they wait, and shorter prompts that pass them never starve them") {
  Queue queue{Scheduler({.requests = 4, .prefill_tokens = 100})};
  for (int i = 0; i < 20; ++i) queue.add({.prompt_tokens = 2000});
  std::map<Scheduler::Id, int> steps_taken;
  int documents_done = 0;
  for (int step = 0; documents_done < 20; ++step) {
    REQUIRE(step < 3 * 20 * 20);
    if (step % 4 == 0) queue.add({.prompt_tokens = 10});
    if (step % 8 == 0) queue.add({.prompt_tokens = 200});
    const Scheduler::Plan plan = queue.plan();
    for (const auto& [id, tokens] : plan.prefill)
      queue.scheduler.set_prompt_tokens_left(id, queue.demands[id].prompt_tokens -= tokens);
    for (const Scheduler::Id id : plan.decode) {
      if (id < 20) CHECK(id == documents_done++);
      queue.scheduler.remove(id);
    }
    for (const auto& [id, demand] : queue.demands) {
      if (id >= 20 && demand.prompt_tokens > 0) REQUIRE(++steps_taken[id] < (demand.prompt_tokens == 10 ? 2 : 40));
    }
  }
}

TEST_CASE("a prompt that a finished one has made short passes the documents before it") {
  Queue queue{Scheduler({.requests = 8, .prefill_tokens = 100})};
  for (int i = 0; i < 4; ++i) queue.add({.prompt_tokens = 1000});
  CHECK(queue.plan().admitted == Ids{0});
  queue.demands[3].prompt_tokens = 5;
  queue.scheduler.set_prompt_tokens_left(0, 0);
  CHECK(queue.plan().admitted == Ids{1, 3});
}

TEST_CASE("short prompts pass a document that waits for bytes, as long as they cannot delay it") {
  Queue queue{Scheduler({.requests = 8, .bytes = 100, .prefill_tokens = 100})};
  queue.add({.own_bytes = 50});
  queue.add({.own_bytes = 75, .prompt_tokens = 1000});
  for (int i = 0; i < 3; ++i) queue.add({.own_bytes = 10, .prompt_tokens = 5});
  CHECK(queue.plan().admitted == Ids{0, 2, 3});
  queue.scheduler.remove(0);
  CHECK(queue.plan().admitted == Ids{1});
}

TEST_CASE("under random load the limits hold, and every request that can fit ends") {
  std::mt19937_64 random(GENERATE(1, 2, 3));
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
  const std::vector<SharedBlock> contexts{block_of(300), block_of(500), block_of(40)};
  Queue queue{Scheduler({.requests = 5, .bytes = 1000, .prefill_tokens = 64})};
  std::set<Scheduler::Id> running;
  size_t ended = 0;
  for (int step = 0; ended < 200; ++step) {
    REQUIRE(step < 10000);
    if (queue.demands.size() < 200) queue.add({up_to(600), {contexts[up_to(2)]}, 1 + up_to(300)});
    const Scheduler::Plan plan = queue.plan();
    for (const Scheduler::Id id : plan.too_large)
      CHECK(queue.demands[id].own_bytes + queue.demands[id].shared[0].bytes > 1000);
    ended += plan.too_large.size();
    running.insert(plan.admitted.begin(), plan.admitted.end());
    std::set<int64_t> shared;
    int64_t own = 0;
    for (const Scheduler::Id id : running) {
      own += queue.demands[id].own_bytes;
      shared.insert(queue.demands[id].shared[0].bytes);
    }
    REQUIRE(std::reduce(shared.begin(), shared.end(), own) == queue.scheduler.reserved_bytes());
    REQUIRE((queue.scheduler.reserved_bytes() <= 1000 && running.size() <= 5));
    for (const auto& [id, tokens] : plan.prefill)
      queue.scheduler.set_prompt_tokens_left(id, queue.demands[id].prompt_tokens -= tokens);
    for (const Scheduler::Id id : plan.decode) {
      if (up_to(3) != 0) continue;
      queue.scheduler.remove(id);
      ended += running.erase(id);
    }
  }
}
