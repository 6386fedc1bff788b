#pragma once

#include <kvpress/session/session.hpp>

#include "ops/type_names.hpp"
#include "press/traits.hpp"

namespace kvpress::detail {

/// How a session treats what it is fed. Feeding changes none of it.
struct SessionSettings {
  /// Throws unless the three go together.
  SessionSettings(std::shared_ptr<const ModelInfo> info, const AnyPress& unbound, const SessionOptions& chosen);

  void set_press(const AnyPress& unbound);
  void set_options(const SessionOptions& chosen);

  CacheType cache_type() const;
  bool is_quantized() const { return RowFormat{cache_type().keys}.quantized(); }
  /// Whether the press gets a ChatHistory.
  bool tends_chat() const { return is_chat && traits.schedule.tends_chats; }
  /// Of entries as they come in, and of a protected span's, which stay so. It is never quantized.
  RowType exact_type() const;

  std::shared_ptr<const ModelInfo> model;
  SessionOptions options;
  AnyPress press;
  PressTraits traits;
  bool has_full_layers = false;
  bool is_chat = false;             ///< More spans will come, and many of them short.
  bool limit_chose_budget = false;  ///< And not the user
};

}  // namespace kvpress::detail
