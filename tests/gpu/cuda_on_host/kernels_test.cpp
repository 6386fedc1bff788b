#include <ATen/Parallel.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>

#include "cli/twins/twin_checks.hpp"
#include "cuda_on_host/emulator.hpp"
#include "ops/cuda/ops.hpp"
#include "support/errors.hpp"

using kvpress::emulator::Barrier;
using kvpress::emulator::Order;
using kvpress::emulator::settings;
using kvpress::ops::TwinCheck;

namespace {

void run(const TwinCheck& check, Order order) {
  at::set_num_threads(1);  // OpenMP's threads do not survive a fork.
  settings.order = order;
  check.run(kvpress::ops::cuda::backend()->ops, at::kCPU, static_cast<uint64_t>(order));
}

/// In a child, because a missing barrier may well end in a memory error.
bool passes_without(const Barrier& barrier, const TwinCheck& check) {
  const pid_t child = fork();
  if (child == 0) {
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    for (const int signal : {SIGSEGV, SIGABRT, SIGFPE}) std::signal(signal, SIG_DFL);
    settings.skipped_barrier = barrier;
    try {
      for (const Order order : {Order::forward, Order::reverse, Order::shuffled}) run(check, order);
    } catch (const std::exception&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return status == 0;
}

size_t barriers_in_source() {
  size_t count = 0;
  for (const auto& file : std::filesystem::directory_iterator(KVPRESS_CUDA_DIR)) {
    std::ifstream stream(file.path());
    for (std::string line; std::getline(stream, line);)
      count += line.find("__syncthreads()") != std::string::npos ? 1 : 0;
  }
  return count;
}

}  // namespace

TEST_CASE("the CUDA kernels equal their twins in any thread order", "[twins]") {
  const Order order = GENERATE(Order::forward, Order::reverse, Order::shuffled);
  for (const TwinCheck& check : kvpress::ops::twin_checks()) {
    CAPTURE(check.name, order);
    if (check.has_kernels_on(at::kCUDA)) CHECK_NOTHROW(run(check, order));
  }
}

TEST_CASE("threads that wait in different places fail their launch, and not the next", "[barriers]") {
  using namespace kvpress::emulator;
  const auto where = [](unsigned threads, const std::function<void()>& work) {
    launch("test", {}, 64, [&] {
      if (thread_index.x < threads) work();
    });
  };
  using Catch::Matchers::ContainsSubstring;
  CHECK_THROWS_WITH(where(31, [] { shuffle(0, 0); }), ContainsSubstring("only a part of a warp"));
  CHECK_THROWS_WITH(where(32, [] { barrier({1, "test"}); }), ContainsSubstring("only a part of a block"));
  CHECK_THROWS_WITH(where(64, [] { barrier({1 + thread_index.x / 32, "test"}); }),
                    ContainsSubstring("only a part of a block"));
  uint64_t sum = 0;
  where(64, [&] {
    const uint64_t third = shuffle(thread_index.x, 3);
    sum += third;
  });
  CHECK(sum == 32 * 3 + 32 * 35);
}

TEST_CASE("removing any barrier fails the checks", "[barriers]") {
  std::map<Barrier, std::vector<const TwinCheck*>> users;
  for (const TwinCheck& check : kvpress::ops::twin_checks()) {
    if (!check.has_kernels_on(at::kCUDA)) continue;
    settings.barriers_reached.clear();
    run(check, Order::forward);
    for (const Barrier& barrier : settings.barriers_reached) users[barrier].insert(users[barrier].begin(), &check);
  }
  CHECK(users.size() == barriers_in_source());
  for (const auto& entry : users) {
    CAPTURE(entry.first.second, entry.first.first);
    CHECK_FALSE(
        std::ranges::all_of(entry.second, [&](const TwinCheck* check) { return passes_without(entry.first, *check); }));
  }
  CHECK(passes_without({1, "no such barrier"}, *users.rbegin()->second.front()));
}
