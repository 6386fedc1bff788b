#include "engine/answer_text.hpp"

#include <algorithm>

namespace kvpress::detail {

bool AnswerText::starts_stop_string(std::string_view text) const {
  return std::ranges::any_of(stop_, [&](const std::string& stop) { return stop.starts_with(text); });
}

std::string AnswerText::release(std::string_view piece, bool more_may_come) {
  if (has_stopped_) return "";
  held_ += piece;
  size_t certain = held_.size();
  for (const std::string& stop : stop_) certain = std::min(certain, held_.find(stop));
  has_stopped_ = certain < held_.size();
  if (more_may_come && !has_stopped_) {
    certain = 0;
    while (certain < held_.size() && !starts_stop_string(std::string_view(held_).substr(certain))) ++certain;
  }
  std::string released = held_.substr(0, certain);
  held_.erase(0, certain);
  return released;
}

}  // namespace kvpress::detail
