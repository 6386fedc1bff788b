#include "engine/answer_text.hpp"

#include <algorithm>

#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// No valid UTF-8 has this byte, so no stop string does.
constexpr char blank = '\xFF';

bool has_reply_tag(std::string_view text) {
  return std::ranges::any_of(reply_tags, [&](std::string_view tag) { return contains(text, tag); });
}

/// Whether `later` could start within `earlier`, in one text.
bool can_start_within(std::string_view earlier, std::string_view later) {
  for (; !earlier.empty(); earlier.remove_prefix(1)) {
    if (earlier.starts_with(later) || later.starts_with(earlier)) return true;
  }
  return false;
}

}  // namespace

size_t AnswerText::View::first_stop() const {
  size_t first = std::string::npos;
  for (const std::string& one : stop) first = std::min(first, text.find(one));
  return first;
}

size_t AnswerText::View::certain() const {
  size_t size = text.size();
  for (const std::string& one : stop) {
    size_t start = text.size() - std::min(text.size(), one.size());
    while (start < size && !one.starts_with(std::string_view(text).substr(start))) ++start;
    size = std::min(size, start);
  }
  return size;
}

AnswerText::AnswerText(const Tokenizer& tokenizer, std::span<const std::string> stop, const ReplyForm& form)
    : tokenizer_(tokenizer), stream_(tokenizer), shows_tags_(form.shows_tags) {
  if (form.continues_text) stream_.continue_text();
  for (const std::string& one : stop)
    (form.continues_text || has_reply_tag(one) ? whole_ : content_).stop.push_back(one);
  if (!content_.stop.empty()) splitter_.emplace(form.starts_as_thinking, form.offers_tools);
}

bool AnswerText::bears_on_stops(std::string_view special_token) const {
  const auto overlaps = [&](const std::string& stop) {
    return can_start_within(stop, special_token) || can_start_within(special_token, stop);
  };
  return std::ranges::any_of(whole_.stop, overlaps) || std::ranges::any_of(content_.stop, overlaps);
}

std::string AnswerText::push(TokenId token) {
  if (!tokenizer_.is_special(token)) return release(stream_.push(token), /*is_shown=*/true, /*more_may_come=*/true);
  const std::string_view spelling = tokenizer_.bytes_of(token);
  const bool is_tag = std::ranges::count(reply_tags, spelling) > 0;
  if (!is_tag && !bears_on_stops(spelling)) return "";
  return release(spelling, /*is_shown=*/is_tag && shows_tags_, /*more_may_come=*/true);
}

std::string AnswerText::finish() { return release(stream_.finish(), /*is_shown=*/true, /*more_may_come=*/false); }

std::string AnswerText::release(std::string_view piece, bool is_shown, bool more_may_come) {
  if (has_stopped_) return "";
  shown_ += is_shown ? std::string(piece) : std::string(piece.size(), blank);
  whole_.text += piece;
  if (splitter_) {
    for (const ReplyPiece& part : splitter_->push(piece, more_may_come))
      content_.text += part.kind == ReplyPiece::Kind::content ? part.text : std::string(part.text.size(), blank);
  } else {
    content_.text += piece;
  }
  size_t end = std::min(whole_.first_stop(), content_.first_stop());
  has_stopped_ = end != std::string::npos;
  if (!has_stopped_) end = more_may_come ? std::min(whole_.certain(), content_.certain()) : shown_.size();

  std::string released = shown_.substr(0, end);
  std::erase(released, blank);
  for (std::string* const held : {&shown_, &whole_.text, &content_.text}) held->erase(0, end);
  return released;
}

}  // namespace kvpress::detail
