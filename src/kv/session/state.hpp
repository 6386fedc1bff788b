#pragma once

#include "session/session_layer.hpp"

// Nothing outside this folder includes this file.
namespace kvpress {

namespace detail {

struct SessionAccess {
  static Session::State& usable(const Session& session) { return session.usable(); }
};

/// Throws if the session was moved from, or if a step on it failed or is under way.
inline Session::State& state_of(Session& session) { return SessionAccess::usable(session); }
inline const Session::State& state_of(const Session& session) { return SessionAccess::usable(session); }

}  // namespace detail

/// A session is settings, a cursor and layers. These functions are those that concern all layers at once; spans.cpp has
/// the ones about spans.
struct Session::State {
  /// With empty layers, at the start or at `at`.
  explicit State(detail::SessionSettings chosen, std::optional<detail::Cursor> at = {});

  const ModelInfo& model() const { return *settings.model; }
  const detail::SessionLayer& first_pressed_layer() const;
  /// Changes the press's budget from now on.
  void set_budget(Budget budget);
  int64_t room() const;
  /// Throws unless there is room() for `tokens` more.
  void check_length(int64_t tokens, std::string_view what = "the input") const;
  /// Throws unless a step can feed them now.
  void check_room(detail::Intake intake) const;
  /// Does what can be done for a step before it begins. The session stays usable if there is no memory for it.
  void prepare(detail::Intake intake);
  /// Whether a sequence of `length` tokens needs LongRoPE's long range, which this one is not in.
  bool outgrows_range(int64_t length) const {
    return model().long_rope && !cursor.long_range && length > model().long_rope->after;
  }
  /// Switches to that range if so.
  void expect_length(int64_t length);
  /// For a session that has failed in a step which goes on for others: frees its entries, and lifts its limits.
  void discard_cache();
  std::vector<SharedBlock> shared_blocks() const;
  void wait_for_devices() const;
  /// What the layers' watches have timed since the last call.
  double take_press_seconds();

  /// Throws if `action` cannot come at this point, in the middle of a span.
  void check_between_spans(std::string_view action) const;
  /// As in Session.
  void check_further_spans(int64_t count) const;
  /// Seals the tails. With Hold::pressed or firmer, that ends the span.
  void seal(detail::Hold hold);

  detail::SessionSettings settings;
  detail::Cursor cursor;
  detail::Remarks remarks;
  detail::ByteMeter meter;
  std::vector<detail::SessionLayer> layers;  ///< They refer to all of the above.
  double compress_seconds = 0;

 private:
  void require_room_to_copy_a_part() const;
};

}  // namespace kvpress
