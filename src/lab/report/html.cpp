#include "report/html.hpp"

#include <fmt/format.h>

#include <array>

#include "text/display.hpp"

namespace kvpress::detail {
namespace {

constexpr std::string_view page_style = R"(
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin-top: 2rem; }
svg { max-width: 100%; height: auto; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e3e6eb; }
th:first-child, td:first-child, .left { text-align: left; white-space: normal; min-width: 4rem; }
.best { font-weight: 600; background: #f0f7f0; }
.text { white-space: pre-wrap; font: 14px/1.7 ui-monospace, monospace; }
.sample { border-top: 1px solid #e3e6eb; padding: .6rem 0; }
.sample .text { font: inherit; }
summary { cursor: pointer; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); gap: .5rem; }
.card { border-left: 4px solid #e69f00; background: #f6f7f9; padding: .4rem .6rem; font-size: 14px; }
.card .text { max-height: 18rem; overflow-y: auto; }
.right { border-color: #009e73; } .wrong { border-color: #d55e00; }
.grade { margin: 0 0 .3rem; color: #555; }
)";

}  // namespace

std::string escape_html(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    const size_t special = std::string_view("&<>\"'").find(c);
    result += special == std::string_view::npos ? std::string(1, c)
                                                : std::array{"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"}[special];
  }
  return result;
}

std::string abridged(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  const auto start_of_character = [&](size_t place) {
    while (place > 0 && (static_cast<unsigned char>(text[place]) & 0xC0) == 0x80) --place;
    return place;
  };
  return fmt::format("{} […] {}", text.substr(0, start_of_character(bytes / 2)),
                     text.substr(start_of_character(text.size() - bytes / 2)));
}

std::string html_page(std::string_view title, std::string_view body) {
  return fmt::format(R"(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{0}</title>
<style>{1}</style>
</head>
<body>
<h1>{0}</h1>
{2}</body>
</html>
)",
                     escape_html(title), page_style, body);
}

}  // namespace kvpress::detail
