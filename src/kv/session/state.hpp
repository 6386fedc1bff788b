#pragma once

#include <c10/util/FunctionRef.h>

#include <kvpress/session/session.hpp>

#include "cache/layer_cache.hpp"
#include "core/device_stopwatch.hpp"
#include "ops/type_names.hpp"
#include "press/traits.hpp"
#include "session/fed_tokens.hpp"
#include "session/status.hpp"

namespace kvpress {

namespace detail {

/// Renumbered keys have their offsets in float32, which counts exactly up to here.
constexpr int64_t most_renumbered_tokens = int64_t{1} << 24;

/// A pass through the model that a press makes from within Session::finish_context(). No press acts on its entries.
struct ExtraPass {
  /// If given, it is shown each layer, and the entries are rolled back.
  const std::function<void(const Layer&)>* probe = nullptr;
  /// If given instead, it is shown each layer's activations, and the entries stay as they are.
  const std::function<void(int64_t layer, const Activations&)>* watch = nullptr;
};

struct SessionAccess {
  static Session::State& usable(const Session& session) { return session.usable(); }
  static Session from(std::shared_ptr<Session::State> state) { return Session(std::move(state)); }
};

/// Throws if the session was moved from, or if a step on it failed or is under way.
inline Session::State& state_of(Session& session) { return SessionAccess::usable(session); }
inline const Session::State& state_of(const Session& session) { return SessionAccess::usable(session); }

/// Like Session::fork_with(), but as if the cache had had `type`; by default the model's. Throws if that would have
/// changed the recorded prefill, as another floating type does. A quantized one does not.
Session fork_with(const Session& session, const AnyPress& press, std::optional<CacheType> type);

/// A session with the same press, options and warnings, which has been fed nothing.
Session emptied(const Session& session);

}  // namespace detail

/// state.cpp has what concerns the whole sequence, spans.cpp how it is cut into spans, layer_step.cpp what happens to
/// one layer in a step, and rounding_schedule.cpp when entries are quantized.
struct Session::State {
  struct LayerState {
    detail::LayerCache cache;
    PressState press_state;
    Activations recorded;
    std::shared_ptr<const at::Tensor> output_projection;  ///< Unpacked, for a press that reads it at every step
    int64_t trimmed_to = 0;  ///< The sliding window has dropped the protected tokens before this position.
  };

  /// The positions of the context that announce_context() said would follow, without leading protected tokens.
  struct Announced {
    int64_t first = 0;
    int64_t end = 0;
  };

  State(std::shared_ptr<const ModelInfo> info, const AnyPress& unbound, const SessionOptions& settings);

  // The whole sequence.
  void set_press(const AnyPress& unbound);
  /// Changes the press's budget from now on.
  void set_budget(Budget budget);
  const Rope& rope(int64_t layer) const { return long_range ? model->long_rope->rope : model->layers[layer].rope; }
  detail::CacheType cache_type() const;
  /// Of most entries, once they are older.
  RowFormat key_format() const;
  RowFormat value_format() const;
  /// Of entries as they come in, and of a protected span's, which stay so. It is never quantized.
  RowFormat format() const;
  /// False for the sliding layers of a model that has full ones too.
  bool is_pressed(int64_t layer) const;
  const detail::LayerCache& first_pressed_cache() const;
  int64_t largest_part_bytes() const;
  int64_t room() const;
  /// Throws unless there is room() for `tokens` more.
  void check_length(int64_t tokens, std::string_view what = "the input") const;
  /// Throws unless a step can feed them now.
  void check_room(int64_t tokens, Phase phase) const;
  /// Does what can be done for a step before it begins. The session stays usable if there is no memory for it.
  void prepare(int64_t tokens, Phase phase);
  /// Whether a sequence of `length` tokens needs LongRoPE's long range, which this one is not in.
  bool outgrows_range(int64_t length) const {
    return model->long_rope && !long_range && length > model->long_rope->after;
  }
  /// Switches to that range if so.
  void expect_length(int64_t length);
  /// For a session that has failed in a step which goes on for others: frees its entries, and lifts its limits.
  void discard_cache();
  void warn(const std::string& message);
  void wait_for_devices() const;
  /// What all of press_watches have timed since the last call.
  double take_press_seconds();

  // Spans.
  bool is_protecting() const { return tokens_seen < protect_until; }
  /// Throws if `action` cannot come at this point, in the middle of a span.
  void check_between_spans(std::string_view action) const;
  /// Throws if the press has a budget that it could not keep with one more span.
  void check_further_span() const;
  /// Seals the tails. With Hold::pressed or firmer, that ends the span.
  void seal(detail::Hold hold);
  /// Ends a protected span where it has come to.
  void end_protection();
  /// Whether the tails are sealed once these tokens are in.
  bool seals_after(int64_t tokens, Phase phase) const;

  // One layer.
  /// Whether a step calls the press.
  bool presses(int64_t layer, Phase phase) const;
  /// Puts the entries that the press may edit into the tail, and makes room there for the step's.
  void make_room(int64_t layer, int64_t tokens, Phase phase);
  /// Between steps there are no `activations`.
  Layer open_layer(int64_t layer, int64_t next_position, Phase phase, const std::optional<Activations>& activations);
  /// Runs the press on a layer that has just taken the step's entries.
  void press_layer(int64_t layer, int64_t next_position, Phase phase, const Activations& activations);
  /// Does `work`, and counts its errors and warnings as the press's.
  void as_press(int64_t layer, c10::function_ref<void()> work);
  /// The rest of a layer's step, with or without a press: recording, the sliding window and rounding.
  void after_press(int64_t layer, int64_t next_position, Phase phase, const Activations& activations);
  /// Drops what the token at `next_position` and all later ones cannot see.
  void trim_to_window(int64_t layer, int64_t next_position, Phase phase);

  // Rounding.
  bool rounds(int64_t layer) const;
  /// Adds to what a calibration knows of the layer's queries.
  void note_queries(int64_t layer, Phase phase, const at::Tensor& queries);
  /// What is to be rounded, if anything, now that the press is done with the layer.
  std::optional<detail::RoundingRun> due_run(int64_t layer, int64_t next_position, Phase phase);
  /// Does that for a context, outside a step.
  void round_context(int64_t layer, int64_t next_position);

  std::shared_ptr<const ModelInfo> model;
  SessionOptions options;
  AnyPress press;
  detail::PressTraits traits;
  bool has_full_layers = false;

  detail::Status status = detail::Status::ready;
  detail::ByteMeter meter;
  std::vector<LayerState> layers;
  int64_t tokens_seen = 0;
  detail::FedTokens fed;
  Announced announced;
  int64_t protect_until = 0;  ///< The end of the latest span from protect_next().
  bool long_range = false;
  bool is_chat = false;             ///< More spans will come, and many of them short.
  bool limit_chose_budget = false;  ///< And not the user

  double compress_seconds = 0;
  /// One for each layer. A step times the presses of its whole batch with those of its first session.
  std::vector<detail::DeviceStopwatch> press_watches;
  std::vector<Choice> choices;
  std::vector<std::string> warnings;
  bool press_has_warned = false;
};

}  // namespace kvpress
