#include <map>

#include "report/html.hpp"
#include "report/page.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// Beyond this a browser labours, and the files beside the page have all.
constexpr size_t most_page_bytes = size_t{24} << 20;
constexpr size_t most_text_bytes = 4000;
constexpr size_t unfolded_items = 50;

/// To one item, each with its method's title.
using Replies = std::vector<std::pair<const Outcome*, std::string>>;

/// How many grades, and how many answers, differ from the first.
std::pair<int, int> changes_in(const Replies& replies) {
  const Outcome& first = *replies.front().first;
  int grades = 0;
  int answers = 0;
  for (const auto& [own, method] : replies) {
    const bool has_extracts = !first.extracted.empty() && !own->extracted.empty();
    grades += own->score != first.score ? 1 : 0;
    answers += (has_extracts ? own->extracted != first.extracted : trim(own->text) != trim(first.text)) ? 1 : 0;
  }
  return {grades, answers};
}

std::string shown(std::string_view text) { return escape_html(abridged(text, most_text_bytes)); }

std::string card(const Outcome& reply, const std::string& methods) {
  const std::string_view failure = reply.is_undecided ? "undecided" : "wrong";
  const std::string_view look = reply.score == 1 ? "right" : (reply.score == 0 ? failure : "partly");
  const std::string grade = look == "partly" ? fmt::format("partly right, {:.2f}", reply.score) : std::string(look);
  const std::string extracted = reply.extracted.empty() ? "" : ": " + shown(reply.extracted);
  return fmt::format(R"(<div class="card {}"><b>{}</b><p class="grade">{}{}</p><div class="text">{}</div></div>)", look,
                     escape_html(methods), grade, extracted, shown(trim(reply.text)));
}

/// Methods that gave the same reply share a card.
std::string cards(const Replies& replies) {
  Replies distinct;
  for (const auto& reply : replies) {
    const auto same = std::ranges::find_if(distinct, [&](const auto& known) {
      return trim(known.first->text) == trim(reply.first->text) && known.first->score == reply.first->score;
    });
    if (same == distinct.end()) {
      distinct.push_back(reply);
    } else {
      same->second += " · " + reply.second;
    }
  }
  std::string html;
  for (const auto& [reply, methods] : distinct) html += card(*reply, methods) + "\n";
  return html;
}

std::string item_html(const Replies& replies, bool is_unfolded) {
  const Item& item = *replies.front().first->item;
  const auto [grades, answers] = changes_in(replies);
  const std::string summary = grades + answers == 0 ? "no change"
                                                    : fmt::format("{} of {} grades and {} of the answers changed",
                                                                  grades, replies.size() - 1, answers);
  std::string html = fmt::format("<details class=\"sample\"{}><summary><b>{}</b>: {}</summary>\n",
                                 is_unfolded ? " open" : "", escape_html(item.title), summary);
  html += fmt::format("<div class=\"text\">{}</div>\n", shown(item.question));
  if (!item.trace.empty())
    html += fmt::format("<details><summary>Trace</summary><div class=\"text\">{}</div></details>\n", shown(item.trace));
  html += fmt::format("<p><b>Reference:</b> {}</p>\n", shown(item.reference));
  return html + "<div class=\"cards\">\n" + cards(replies) + "</div></details>\n";
}

}  // namespace

void Page::add_answers(std::string_view heading, std::span<const Result* const> results) {
  if (results.empty()) return;
  std::map<Item::Key, Replies> by_item;
  for (const Result* const result : results) {
    for (const Outcome& outcome : result->outcomes) {
      if (outcome.is_graded) by_item[outcome.item->key()].emplace_back(&outcome, result->title);
    }
  }
  std::multimap<std::pair<int, int>, const Replies*, std::greater<>> by_changes;
  for (const auto& [key, replies] : by_item) by_changes.emplace(changes_in(replies), &replies);

  begin_section(heading, "Those that compression changed come first.");
  const size_t last_byte = body_.size() + most_page_bytes;
  size_t listed = 0;
  for (const auto& [changes, replies] : by_changes) {
    if (body_.size() < last_byte) body_ += item_html(*replies, listed++ < unfolded_items);
  }
  if (listed < by_item.size())
    body_ += fmt::format("<p>The other {} samples, with fewer changes, are left out.</p>\n", by_item.size() - listed);
}

}  // namespace kvpress::detail
