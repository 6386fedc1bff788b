#include <kvpress/presses/snapkv.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("a factory with state serves specs and descriptions, also in a copy of the registry") {
  Registry copy;
  {
    Registry registry;
    const auto window = std::make_shared<int64_t>(7);
    registry.add_factory("snapkv", "with a short window", [window] {
      auto press = std::make_unique<SnapKVPress>();
      press->window_size = *window;
      return press;
    });
    copy = registry;
  }
  CHECK(copy.make("SnapKV").spec() == "snapkv(window_size=7, kernel_size=5)");
  CHECK(copy.make("snapkv(window_size=9)").spec() == "snapkv(window_size=9, kernel_size=5)");
  CHECK(copy.describe().at(0).summary == "with a short window");
  const auto kept = [](const AnyPress& press) { return prefilled(tiny().model(), press, 100).kept(); };
  CHECK(kept(copy.make("snapkv", Budget::count(20))) == kept(make_press("snapkv(window_size=7)", Budget::count(20))));
}

TEST_CASE("a factory that cannot give a press is refused by name") {
  const auto plain = []() -> std::unique_ptr<BasePress> { return std::make_unique<SnapKVPress>(); };
  Registry registry;
  registry.add_factory("snapkv", "", plain);
  CHECK_REFUSED(registry.add_factory("Snap_KV", "", plain), "already a press named");
  CHECK_REFUSED(registry.add_factory("a b", "", plain), "cannot be named");
  CHECK_REFUSED(registry.add_factory("empty", "", {}), "empty needs a factory");
  registry.add_factory("barren", "", [] { return nullptr; });
  CHECK_REFUSED(registry.make("barren"), "the factory of barren returned no press");
  CHECK_REFUSED(registry.describe(), "the factory of barren returned no press");
}
