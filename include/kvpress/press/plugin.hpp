#pragma once

#include <torch/version.h>

#include <kvpress/core/version.hpp>
#include <kvpress/press/registry.hpp>

#if defined(_LIBCPP_VERSION)
#define KVPRESS_DETAIL_CXX_ABI "libc++"
#elif defined(_GLIBCXX_DEBUG)
#define KVPRESS_DETAIL_CXX_ABI "libstdc++ in debug mode"
#elif _GLIBCXX_USE_CXX11_ABI
#define KVPRESS_DETAIL_CXX_ABI "libstdc++ with the C++11 ABI"
#else
#define KVPRESS_DETAIL_CXX_ABI "libstdc++ with the old ABI"
#endif

#define KVPRESS_DETAIL_PLUGIN_MARK "kvpress plugin built against: "
#define KVPRESS_DETAIL_PLUGIN_ABI "kvpress " KVPRESS_VERSION ", LibTorch " TORCH_VERSION ", " KVPRESS_DETAIL_CXX_ABI

/// Defines a plugin's entry point: `KVPRESS_PLUGIN(registry) { registry.add<MyPress>(); }`.
#define KVPRESS_PLUGIN(registry)                                                            \
  extern "C" __attribute__((visibility("default"), used)) const char kvpress_plugin_abi[] = \
      KVPRESS_DETAIL_PLUGIN_MARK KVPRESS_DETAIL_PLUGIN_ABI;                                 \
  extern "C" __attribute__((visibility("default"))) void kvpress_register(::kvpress::Registry&(registry))
