#include "store/shared_prefill.hpp"

#include <kvpress/ops/rows.hpp>

#include "store/driver.hpp"

namespace kvpress::detail {
namespace {

/// Beyond this, a press's own prefill is better than keeping all layers' activations.
constexpr int64_t max_recorded_bytes = int64_t{2} << 30;

int64_t recorded_bytes(const ModelInfo& model, const Needs& needs, int64_t tokens) {
  int64_t floats = 0;
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const HeadShape shape = model.shape_of(layer);
    floats += std::min(needs.step_queries(), tokens) * shape.query_heads * shape.head_dim;
    if (needs.hidden_states > 0) floats += tokens * model.hidden_size;
  }
  return 4 * floats;
}

}  // namespace

SharedPrefill::SharedPrefill(Model model, std::vector<TokenId> context, const Needs& needs, SessionOptions session,
                             PrefillOptions prefill)
    : model_(std::move(model)),
      context_(std::move(context)),
      needs_(needs),
      session_(session),
      prefill_(std::move(prefill)),
      records_fit_(recorded_bytes(*model_.info(), needs, std::ssize(context_)) <= max_recorded_bytes) {}

/// A quantized cache is rounded after each layer's attention, and one of another floating type before it.
RowType SharedPrefill::fed_type(std::optional<RowType> stored) const {
  return stored && !RowFormat{*stored}.quantized() ? *stored : ops::row_type(model_.info()->dtype);
}

bool SharedPrefill::can_serve(const AnyPress& press, std::optional<CacheType> type) const {
  const bool needs_records = press && press->needs().step_queries() + press->needs().hidden_states > 0;
  const bool is_fed_alike = fed_type(type ? std::optional(type->keys) : std::nullopt) == fed_type(session_.cache_type);
  return prefill_.chunk == 0 && is_fed_alike && (!needs_records || records_fit_);
}

Session SharedPrefill::compress(const AnyPress& press, std::optional<CacheType> type) {
  if (can_serve(press, type)) return from_recording(press, type);
  Session session(model_.info(), press, with_cache_type(session_, type));
  model_.prefill(session, context_, prefill_);
  return session;
}

Session SharedPrefill::uncompressed() { return from_recording({}, cache_type_of(session_)); }

Session SharedPrefill::from_recording(const AnyPress& press, std::optional<CacheType> type) {
  if (!recording_) {
    SessionOptions options = session_;
    options.record = records_fit_ ? needs_ : Needs();
    Session recording(model_.info(), AnyPress(), options);
    model_.prefill(recording, context_, {.progress = prefill_.progress});
    recording_ = std::move(recording);
  }
  const SessionOptions typed = with_cache_type({}, type);
  Session shared = recording_->fork_with(press, typed.cache_type, typed.value_type);
  model_.finish_context(shared, context_, prefill_.prompt, [&] {
    if (prefill_.progress) prefill_.progress(1);
  });
  return shared;
}

}  // namespace kvpress::detail
