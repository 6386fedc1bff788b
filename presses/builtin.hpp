#pragma once

#include <kvpress/press/registry.hpp>

namespace kvpress {

/// Every press that comes with kvpress. Copy it to add your own.
const Registry& builtin_presses();

/// A built-in press from a spec such as "adakv(snapkv(window_size=32))". `budget` goes before the spec's own.
AnyPress make_press(std::string_view spec, std::optional<Budget> budget = {});

}  // namespace kvpress
