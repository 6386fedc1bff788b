#include "sweep/inspection.hpp"

#include <fmt/format.h>

#include "core/files.hpp"
#include "report/html.hpp"
#include "text/display.hpp"

namespace kvpress::detail {
namespace {

std::string background(double share) {
  const auto [red, green, blue] = Inspection::colour(share);
  return fmt::format(R"(style="background:#{:02x}{:02x}{:02x}")", red, green, blue);
}

}  // namespace

Inspection::Inspection(const Tokenizer& tokenizer, std::span<const TokenId> tokens, const Session& session)
    : kept_(session.kept()), stats_(session.stats()), spec_(session.press().spec()), holders_(tokens.size()) {
  TextStream stream(tokenizer, /*keep_special=*/true);
  for (const TokenId token : tokens) pieces_.push_back(stream.push(token));
  if (!pieces_.empty()) pieces_.back() += stream.finish();
  for (const auto& layer : kept_) {
    for (const std::vector<int32_t>& head : layer) {
      for (const int32_t token : head) {
        if (token < std::ssize(holders_)) ++holders_[token];
      }
    }
  }
}

double Inspection::share_of_heads(size_t token) const {
  return static_cast<double>(holders_[token]) / static_cast<double>(stats_.heads);
}

double Inspection::share_of_tokens(const std::vector<int32_t>& head) const {
  return static_cast<double>(head.size()) / static_cast<double>(std::max<int64_t>(stats_.tokens, 1));
}

std::string Inspection::summary() const {
  return fmt::format("{} evicted {:.0f}% of the entries of {} tokens: {} in place of {}.", spec_,
                     100 * stats_.compression_ratio(), stats_.tokens, format_bytes(stats_.bytes),
                     format_bytes(stats_.uncompressed_bytes));
}

std::array<int, 3> Inspection::colour(double share) {
  return {255, static_cast<int>(255 - 115 * share), static_cast<int>(255 - 255 * share)};
}

void Inspection::write_page(const std::filesystem::path& file) const {
  std::string body =
      fmt::format("<p>{}</p>\n<h2>Tokens, by the share of heads that kept them</h2>\n<p>", escape_html(summary()));
  for (const int percent : {0, 25, 50, 75, 100})
    body += fmt::format("<span {}>&nbsp;{}%&nbsp;</span> ", background(percent / 100.0), percent);
  body += "</p>\n<div class=\"text\">";
  for (size_t i = 0; i < pieces_.size(); ++i) {
    body += fmt::format(R"(<span {} title="token {}: {} of {} heads">{}</span>)", background(share_of_heads(i)), i,
                        holders_[i], stats_.heads, escape_html(pieces_[i]));
  }
  body += "</div>\n<h2>Entries per layer and head</h2>\n<div class=\"scroll\"><table>\n<tr><th>layer</th>";
  for (size_t head = 0; head < most_heads(); ++head) body += fmt::format("<th>head {}</th>", head);
  for (size_t layer = 0; layer < kept_.size(); ++layer) {
    body += fmt::format("</tr>\n<tr><td>{}</td>", layer);
    for (const auto& head : kept_[layer])
      body += fmt::format("<td {}>{}</td>", background(share_of_tokens(head)), head.size());
  }
  write_atomically(file, html_page("What the cache kept", body + "</tr>\n</table></div>\n"));
}

}  // namespace kvpress::detail
