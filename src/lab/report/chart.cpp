#include "report/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "report/html.hpp"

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

std::string error_bar(size_t series, double x, double low, double high) {
  return fmt::format(R"(<path class="bar" d="M{:.1f} {:.1f}h6m-3 0V{:.1f}m-3 0h6" fill="none" stroke="{}"/>)", x - 3,
                     low, high, colours[series % colours.size()]);
}

Axis vertical_axis(const Chart& chart) {
  double highest = 0;
  double lowest_positive = std::numeric_limits<double>::max();
  for (const Chart::Level& own : chart.levels) highest = std::max(highest, own.y);
  for (const Chart::Series& line : chart.series) {
    for (const Chart::Point& point : line.points) {
      // A few samples can give an interval that would flatten all else.
      const double end = point.bar ? std::min(point.bar->second, std::max(3 * point.y, 1.0)) : 0;
      highest = std::max({highest, point.y, end});
      if (point.y > 0) lowest_positive = std::min(lowest_positive, point.y);
    }
  }
  return chart.logarithmic_y ? Axis::logarithmic(lowest_positive, highest) : Axis::linear(highest);
}

/// Where the points of each series lie from left to right.
class Across {
 public:
  explicit Across(const Chart& chart) : series_(static_cast<double>(chart.series.size())) {
    std::set<double> values;
    for (const Chart::Series& line : chart.series) {
      for (const Chart::Point& point : line.points) values.insert(point.x);
    }
    axis_ = Axis::linear(values.empty() ? 0 : *values.rbegin());
    if (chart.grouped_x) groups_.assign(values.begin(), values.end());
  }

  double place(size_t series, double x) const {
    if (groups_.empty()) return left + axis_.share(x) * (right - left);
    const double spacing = std::min(24.0, 0.8 * group_width() / series_);
    return middle_of_group(x) + (static_cast<double>(series) - (series_ - 1) / 2) * spacing;
  }

  std::string tick_labels() const {
    std::string text;
    for (const double x : groups_) text += label(middle_of_group(x), bottom + 22, "middle", fmt::format("{:g}", x));
    for (int i = 0; groups_.empty() && i <= axis_.ticks; ++i)
      text += label(place(0, axis_.tick(i)), bottom + 22, "middle", fmt::format("{:g}", axis_.tick(i)));
    return text;
  }

 private:
  double group_width() const { return (right - left) / static_cast<double>(groups_.size()); }
  double middle_of_group(double x) const {
    return left + (static_cast<double>(std::ranges::find(groups_, x) - groups_.begin()) + 0.5) * group_width();
  }

  double series_;
  Axis axis_;
  std::vector<double> groups_;
};

}  // namespace

void Chart::add(const std::string& name, Point point) {
  auto own = std::ranges::find(series, name, &Series::name);
  if (own == series.end()) own = series.insert(own, {name, {}});
  own->points.push_back(std::move(point));
}

std::string Chart::svg(bool standalone) const {
  const Across across(*this);
  const Axis up = vertical_axis(*this);
  const auto y_of = [&](double y) { return bottom - std::clamp(up.share(y), 0.0, 1.0) * (bottom - top); };

  std::string body;
  for (int i = 0; i <= up.ticks; ++i) {
    body += level(y_of(up.tick(i)), R"(stroke="#e3e6eb")") +
            label(left - 10, y_of(up.tick(i)) + 4, "end", fmt::format("{:g}", up.tick(i)));
  }
  body += across.tick_labels();
  body += label((left + right) / 2, bottom + 44, "middle", x_label);
  body += "<g transform=\"rotate(-90)\">" + label(-(top + bottom) / 2, 14, "middle", y_label) + "</g>\n";

  double legend = top - legend_step + 6;
  const auto legend_entry = [&](const std::string& name) {
    return label(right + 42, (legend += legend_step) + 4, "start", name);
  };
  bool any_marked = false;
  for (size_t s = 0; s < series.size(); ++s) {
    std::vector<Point> points = series[s].points;
    std::ranges::sort(points, {}, &Point::x);
    std::string path;
    std::string markers;
    for (const Point& point : points) {
      const double x = across.place(s, point.x);
      path += fmt::format("{:.1f},{:.1f} ", x, y_of(point.y));
      if (point.bar) markers += error_bar(s, x, y_of(point.bar->first), y_of(point.bar->second));
      markers += (point.marked ? ring(x, y_of(point.y)) : "") + marker(s, x, y_of(point.y), point.tooltip);
      any_marked = any_marked || point.marked;
    }
    body += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5" opacity="{}"/>{})", path,
                        colours[s % colours.size()], grouped_x ? 0.2 : 1, markers);
    body += legend_entry(shortened(series[s].name));
    body += marker(s, right + 28, legend, series[s].name) + "\n";
  }
  constexpr std::array dashes{"5 4", "1 3", "12 4", "8 3 1 3"};
  for (size_t i = 0; i < levels.size(); ++i) {
    const std::string look = fmt::format(R"(stroke="#555" stroke-dasharray="{}")", dashes[i % dashes.size()]);
    body += level(y_of(levels[i].y), look) + legend_entry(shortened(levels[i].name));
    body += fmt::format(R"(<path d="M{} {}h22" {}/>)", right + 14, legend, look);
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
