#pragma once

#include <utility>

namespace kvpress::detail {

enum class Status {
  ready,
  unpressed,  ///< A context is in, and its press waits for Session::finish_context().
  busy,       ///< Its layers disagree, as some have taken a change and others not yet.
  failed,     ///< Likewise, for good.
};

/// Marks a session busy for as long as it lives, and failed unless it is told that the change is complete. A session
/// leaves `ready` and `unpressed` in no other way.
class Change {
 public:
  explicit Change(Status& status) : status_(&status), before_(std::exchange(status, Status::busy)) {}
  Change(Change&& other) noexcept : status_(std::exchange(other.status_, nullptr)), before_(other.before_) {}
  Change& operator=(Change&&) = delete;
  ~Change() { end_as(Status::failed); }

  void complete() { end_as(before_); }

  void end_as(Status status) {
    if (status_ != nullptr) *status_ = status;
    status_ = nullptr;
  }

 private:
  Status* status_;
  Status before_;
};

}  // namespace kvpress::detail
