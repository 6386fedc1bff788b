#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kvpress::detail {

/// A line chart. All its strings are text, and its linear axes start at 0.
struct Chart {
  struct Point {
    double x;
    double y;
    bool marked = false;
    std::string tooltip;
    std::optional<std::pair<double, double>> bar;  ///< The ends of y's interval
  };
  struct Series {
    std::string name;
    std::vector<Point> points;
  };

  /// What has no place on the x axis, drawn as a dashed line.
  struct Level {
    std::string name;
    double y;
  };

  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  std::vector<Level> levels;
  bool logarithmic_y = false;  ///< Over five decades at most. What lies below them is drawn at the bottom.
  /// Where x takes only a few values: each gets a column of its own, in which the series stand side by side.
  bool grouped_x = false;

  /// To the series of that name, which may be new.
  void add(const std::string& name, Point point);
  /// A `standalone` one can be a file of its own.
  std::string svg(bool standalone = false) const;
};

}  // namespace kvpress::detail
