#pragma once

#include <c10/util/FunctionRef.h>

#include "cache/layer_cache.hpp"
#include "core/device_stopwatch.hpp"
#include "session/cursor.hpp"
#include "session/settings.hpp"

namespace kvpress::detail {

/// What a session has to tell its user.
struct Remarks {
  void warn(const std::string& message) {
    if (std::ranges::count(warnings, message) == 0) warnings.push_back(message);
  }

  std::vector<Choice> choices;
  std::vector<std::string> warnings;
  bool press_has_warned = false;
};

/// One layer of a session: its entries, and what happens to them in a step. It reads the session's settings and cursor,
/// and knows nothing of the other layers. rounding_schedule.cpp has when its entries are quantized.
class SessionLayer {
 public:
  SessionLayer(int64_t index, const SessionSettings& settings, const Cursor& cursor, Remarks& remarks,
               ByteMeter& meter);

  const LayerInfo& info() const { return settings_.model->layers[index_]; }
  const Rope& rope() const { return cursor_.long_range ? settings_.model->long_rope->rope : info().rope; }
  HeadShape shape() const { return settings_.model->shape_of(index_); }
  int64_t heads() const { return shape().kv_heads; }
  /// Of most entries, once they are older.
  RowFormat key_format() const { return format_of(settings_.cache_type().keys); }
  RowFormat value_format() const { return format_of(settings_.cache_type().values); }
  RowFormat exact_format() const { return format_of(settings_.exact_type()); }
  RowFormat format_of(RowType type) const { return {type, shape().head_dim}; }
  /// False for the sliding layers of a model that has full ones too.
  bool is_pressed() const { return !settings_.has_full_layers || info().sliding_window == 0; }
  /// Whether a step calls the press.
  bool presses(Intake intake) const;
  bool rounds() const;

  /// Becomes a fork of `source`.
  void share(const SessionLayer& source);
  /// Likewise, as by LayerCache::borrow().
  void borrow(const SessionLayer& source);

  // A step, in this order.
  /// Puts the entries that the press may edit into the tail, and makes room there for the step's.
  void make_room(Intake intake);
  /// Adds to what a calibration knows of the layer's queries.
  void note_queries(Phase phase, const at::Tensor& queries);
  /// Runs the press, once the tail has the step's entries.
  void press(Intake intake, const Activations& activations);
  /// The rest, with or without a press: recording, the sliding window and rounding.
  void after_press(Intake intake, const Activations& activations);

  /// What a press sees. Between steps there are no `activations`.
  Layer open(Intake intake = {}, const std::optional<Activations>& activations = {});
  /// Does `work`, and counts its errors and warnings as the press's.
  void as_press(c10::function_ref<void()> work);
  /// Drops what no token after `intake` can see.
  void trim_to_window(Intake intake = {});
  /// Rounds what is due of a context, outside a step.
  void round_context(Intake intake = {});
  void seal(Hold hold);
  /// Seals the tokens of SessionOptions::protected_tokens as a protected span, as far as they are in with `intake`.
  void seal_leading_span(Intake intake = {});
  /// Gives the keys the angles that `to` would have.
  void turn_keys(const Rope& to);

  LayerCache cache;
  PressState press_state;
  Activations recorded;  ///< Forks do not inherit it.
  /// A step times the presses of its whole batch with the watches of its first session.
  DeviceStopwatch press_watch;

 private:
  /// Whether the tail is sealed once these tokens are in.
  bool seals_after(Intake intake) const;
  /// What is to be rounded, if anything, now that the press is done with the layer.
  std::optional<RoundingRun> due_run(Intake intake);

  int64_t index_;
  const SessionSettings& settings_;
  const Cursor& cursor_;
  Remarks& remarks_;
  std::shared_ptr<const at::Tensor> output_projection_;  ///< Unpacked, for a press that reads it at every step
};

}  // namespace kvpress::detail
