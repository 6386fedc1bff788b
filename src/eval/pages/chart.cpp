#include "eval/pages/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "eval/pages/html.hpp"

namespace kvpress::detail {
namespace {

constexpr double left = 64;
constexpr double right = 620;
constexpr double top = 16;
constexpr double bottom = 340;
constexpr double legend_step = 20;

/// Seven colours and four shapes give 28 series a look of their own, also for readers who confuse some colours.
constexpr std::array colours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444"};
constexpr std::array shapes{"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "m-3.5-3.5h7v7h-7z", "m0-5l4.5 8h-9z",
                            "m0-5l5 5l-5 5l-5-5z"};

/// Evenly spaced ticks, of the values or of their logarithms.
struct Axis {
  double first = 0;
  double step = 1;
  int ticks = 1;
  bool is_logarithmic = false;

  static Axis linear(double highest) {
    highest = highest > 1e-12 && std::isfinite(highest) ? highest : 1;
    const double power = std::pow(10, std::floor(std::log10(highest / 5)));
    const double step = power * (highest <= 6 * power ? 1 : highest <= 12 * power ? 2 : highest <= 30 * power ? 5 : 10);
    return {.step = step, .ticks = static_cast<int>(std::ceil(highest / step - 1e-9))};
  }

  static Axis logarithmic(double lowest, double highest) {
    if (!(highest > 1e-12) || !std::isfinite(highest)) return linear(highest);
    const double last = std::ceil(std::log10(highest));
    const double decades = std::clamp(last - std::floor(std::log10(lowest)), 1.0, 5.0);
    return {.first = last - decades, .ticks = static_cast<int>(decades), .is_logarithmic = true};
  }

  double tick(int index) const { return is_logarithmic ? std::pow(10, first + index) : index * step; }
  double share(double value) const {
    return ((is_logarithmic ? std::log10(std::max(value, tick(0))) : value) - first) / (step * ticks);
  }
};

std::string marker(size_t series, double x, double y, const std::string& tooltip) {
  return fmt::format(R"(<path d="M{:.1f} {:.1f}{}" fill="{}"><title>{}</title></path>)", x, y,
                     shapes[series % shapes.size()], colours[series % colours.size()], escape_html(tooltip));
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, escape_html(text));
}

/// Keeps the end, which names the cache type.
std::string shortened(std::string_view name) {
  if (name.size() <= 38) return std::string(name);
  return fmt::format("{}...{}", name.substr(0, 23), name.substr(name.size() - 12));
}

std::string level(double y, std::string_view look) {
  return fmt::format(R"(<path d="M{} {:.1f}H{}" {}/>)", left, y, right, look);
}

std::string ring(double x, double y) {
  return fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="9" fill="none" stroke="#111"/>)", x, y);
}

}  // namespace

std::string Chart::svg(bool standalone) const {
  double highest_x = 0;
  double highest_y = uncompressed.value_or(0);
  double lowest_positive_y = std::numeric_limits<double>::max();
  bool any_marked = false;
  for (const Series& line : series) {
    for (const Point& point : line.points) {
      highest_x = std::max(highest_x, point.x);
      highest_y = std::max(highest_y, point.y);
      if (point.y > 0) lowest_positive_y = std::min(lowest_positive_y, point.y);
      any_marked = any_marked || point.marked;
    }
  }
  const Axis across = Axis::linear(highest_x);
  const Axis up = logarithmic_y ? Axis::logarithmic(lowest_positive_y, highest_y) : Axis::linear(highest_y);
  const auto x_of = [&](double x) { return left + across.share(x) * (right - left); };
  const auto y_of = [&](double y) { return bottom - up.share(y) * (bottom - top); };

  std::string body;
  for (int i = 0; i <= up.ticks; ++i) {
    body += level(y_of(up.tick(i)), R"(stroke="#e3e6eb")") +
            label(left - 10, y_of(up.tick(i)) + 4, "end", fmt::format("{:g}", up.tick(i)));
  }
  for (int i = 0; i <= across.ticks; ++i)
    body += label(x_of(across.tick(i)), bottom + 22, "middle", fmt::format("{:g}", across.tick(i)));
  body += label((left + right) / 2, bottom + 44, "middle", x_label);
  body += "<g transform=\"rotate(-90)\">" + label(-(top + bottom) / 2, 14, "middle", y_label) + "</g>\n";

  double legend = top - legend_step + 6;
  const auto legend_entry = [&](const std::string& name) {
    return label(right + 42, (legend += legend_step) + 4, "start", name);
  };
  for (size_t s = 0; s < series.size(); ++s) {
    std::vector<Point> points = series[s].points;
    std::ranges::sort(points, {}, &Point::x);
    std::string path;
    std::string markers;
    for (const Point& point : points) {
      path += fmt::format("{:.1f},{:.1f} ", x_of(point.x), y_of(point.y));
      markers += (point.marked ? ring(x_of(point.x), y_of(point.y)) : "") +
                 marker(s, x_of(point.x), y_of(point.y), point.tooltip);
    }
    body += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5"/>{})", path,
                        colours[s % colours.size()], markers);
    body += legend_entry(shortened(series[s].name));
    body += marker(s, right + 28, legend, series[s].name) + "\n";
  }
  if (uncompressed) {
    constexpr std::string_view dashed = R"(stroke="#777" stroke-dasharray="5 4")";
    body += level(y_of(*uncompressed), dashed) + legend_entry("uncompressed");
    body += fmt::format(R"(<path d="M{} {}h16" {}/>)", right + 20, legend, dashed);
  }
  if (any_marked) {
    body += legend_entry("best trade-off");
    body += ring(right + 28, legend);
  }
  return fmt::format(
      R"(<svg{0} viewBox="0 0 920 {1}" width="920" height="{1}" role="img" aria-label="{2} against {3}" )"
      R"(font-family="system-ui, sans-serif" font-size="13" fill="#1c2330"><rect width="920" height="{1}" fill="#fff"/>{4}</svg>)"
      "\n",
      standalone ? R"( xmlns="http://www.w3.org/2000/svg")" : "", std::max(bottom + 54, legend + 16),
      escape_html(y_label), escape_html(x_label), body);
}

}  // namespace kvpress::detail
