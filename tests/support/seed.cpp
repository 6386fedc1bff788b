#include <ATen/Context.h>

#include <catch2/catch_all.hpp>
#include <cstdlib>

namespace kvpress::test {
namespace {

/// LibTorch seeds itself anew in each process, and a case would then pass or fail by chance.
class SeedEachCase : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testCasePartialStarting(const Catch::TestCaseInfo& /*info*/, uint64_t /*part*/) override {
    const char* const seed = std::getenv("KVPRESS_TEST_SEED");
    at::manual_seed(seed != nullptr ? std::stoull(seed) : 0);
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(SeedEachCase)

}  // namespace kvpress::test
