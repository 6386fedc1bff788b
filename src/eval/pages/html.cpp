#include "eval/pages/html.hpp"

#include <fmt/format.h>

#include <array>

#include "text/display.hpp"

namespace kvpress::detail {
namespace {

constexpr std::string_view page_style = R"(
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 60rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin-top: 2rem; }
svg { max-width: 100%; height: auto; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e3e6eb; }
th:first-child, td:first-child, .settings td { text-align: left; white-space: normal; min-width: 4rem; }
.best { font-weight: 600; background: #f0f7f0; }
.text { white-space: pre-wrap; font: 14px/1.7 ui-monospace, monospace; }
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
