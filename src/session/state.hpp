#pragma once

#include <kvpress/session/session.hpp>

#include "core/device_stopwatch.hpp"

namespace kvpress {

struct Session::State {
  struct LayerState {
    detail::LayerCache cache;
    PressState press_state;
    Activations recorded;
    int64_t counted_bytes = 0;
    int64_t protected_gone = 0;  ///< Protected tokens that the sliding window has left behind.
  };

  /// What happens to a step's entries.
  enum class Mode { pressing, probing, extending };

  State(std::shared_ptr<const ModelInfo> info, const AnyPress& unbound, const SessionOptions& settings);

  void set_press(const AnyPress& unbound);
  const Rope& rope(int64_t layer) const { return long_range ? model->long_rope->rope : model->layers[layer].rope; }
  /// False for the sliding layers of a model that has full ones too.
  bool is_pressed(int64_t layer) const;
  bool acts_in(Phase phase) const;
  /// Whether after_attention() would call the press.
  bool presses(int64_t layer, Phase phase) const;
  Layer open_layer(int64_t layer, int64_t next_position, Phase phase, const Activations& activations);

  /// Throws unless `tokens` more can be fed.
  void check_room(int64_t tokens, Phase phase) const;
  /// Switches to LongRoPE if the sequence is about to need it.
  void expect_length(int64_t length);
  /// Runs the press on a layer that has just taken the step's entries.
  void after_attention(int64_t layer, int64_t next_position, Phase phase, const Activations& activations);
  /// Drops what the token at `next_position` and all later ones cannot see.
  void trim_to_window(int64_t layer, int64_t next_position, Phase phase);
  void warn(const std::string& message);
  void count_bytes(int64_t layer);
  void wait_for_devices() const;
  /// What all of press_watches have timed since the last call.
  double take_press_seconds();

  std::shared_ptr<const ModelInfo> model;
  SessionOptions options;
  AnyPress press;
  Schedule schedule;
  Needs needs;
  bool has_full_layers = false;

  std::vector<LayerState> layers;
  int64_t tokens_seen = 0;
  bool long_range = false;
  bool context_unfinished = false;
  bool in_step = false;
  Mode mode = Mode::pressing;
  const std::function<void(const Layer&)>* probe_visitor = nullptr;

  int64_t bytes = 0;
  int64_t peak_bytes = 0;
  double compress_seconds = 0;
  /// One for each layer. A step times the presses of its whole batch with those of its first session.
  std::vector<detail::DeviceStopwatch> press_watches;
  std::vector<std::string> warnings;
  bool press_has_warned = false;
};

}  // namespace kvpress
