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
  };
  struct Series {
    std::string name;
    std::vector<Point> points;
  };

  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  std::optional<double> uncompressed;  ///< Drawn as a dashed level.
  bool logarithmic_y = false;          ///< Over five decades at most. What lies below them is drawn at the bottom.

  /// A `standalone` one can be a file of its own.
  std::string svg(bool standalone = false) const;
};

}  // namespace kvpress::detail
