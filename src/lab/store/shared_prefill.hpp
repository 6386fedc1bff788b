#pragma once

#include <kvpress/model/model.hpp>

#include "ops/type_names.hpp"

namespace kvpress::detail {

/// One context, fed once for all the presses and cache types that allow it. The others get a prefill of their own.
class SharedPrefill {
 public:
  /// `needs` covers all presses to come. The context is fed in the cache type of `session`.
  SharedPrefill(Model model, std::vector<TokenId> context, const Needs& needs, SessionOptions session,
                PrefillOptions prefill);

  /// Whether the one prefill can stand for one with this press and type.
  bool can_serve(const AnyPress& press, std::optional<CacheType> type) const;
  /// What Model::prefill() would give.
  Session compress(const AnyPress& press, std::optional<CacheType> type);
  /// Without a press or chunks, as the model alone would have it.
  Session uncompressed();

 private:
  Session from_recording(const AnyPress& press, std::optional<CacheType> type);
  RowType fed_type(std::optional<RowType> stored) const;

  Model model_;
  std::vector<TokenId> context_;
  Needs needs_;
  SessionOptions session_;
  PrefillOptions prefill_;
  bool records_fit_;
  std::optional<Session> recording_;  ///< Made when it is first needed
};

}  // namespace kvpress::detail
