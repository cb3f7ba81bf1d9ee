#include "bench/compare/chart.h"

#include <cmath>
#include <fstream>

#include "bench/support/measure.h"
#include "bench/support/table.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

constexpr int kWidth = 760;
constexpr int kLeft = 170;
constexpr int kTop = 36;
constexpr int kRowHeight = 18;
constexpr int kDecadeWidth = 110;
constexpr int kDecades = 5;

double X(double nanoseconds) { return kLeft + kDecadeWidth * std::log10(nanoseconds); }

std::string Text(double x, int y, std::string_view attributes, std::string_view text) {
  return fmt::format("<text x='{:.0f}' y='{}' {}>{}</text>\n", x, y, attributes, text);
}

}  // namespace

void DrawChart(const std::string& title, const std::vector<Bar>& bars, const std::string& file) {
  std::string rows = Text(10, 22, "font-size='14' font-weight='bold'", title);
  int y = kTop;
  std::string group;
  for (const Bar& bar : bars) {
    if (bar.group != group) {
      group = bar.group;
      y += kRowHeight + 6;
      rows += Text(10, y - 5, "font-weight='bold'", group);
    }
    const double end = X(bar.nanoseconds);
    rows += Text(kLeft - 8, y + 11, "text-anchor='end'", bar.label);
    rows += fmt::format("<rect x='{}' y='{}' width='{:.0f}' height='14' fill='{}'/>\n", kLeft, y,
                        end - kLeft, bar.own ? "#0b69c7" : "#a9b1ba");
    rows += Text(end + 5, y + 11, "", Figure(bar.nanoseconds));
    y += kRowHeight;
  }
  std::string axis;
  for (int decade = 0; decade <= kDecades; ++decade) {
    const double nanoseconds = std::pow(10, decade);
    axis += fmt::format("<path d='M{:.0f} {}V{}' stroke='#e1e4e8'/>\n", X(nanoseconds),
                        kTop + kRowHeight, y + 4);
    axis += Text(X(nanoseconds), y + 18, "text-anchor='middle'",
                 decade < 3 ? fmt::format("{:.0f} ns", nanoseconds)
                            : fmt::format("{:.0f} µs", nanoseconds / 1000));
  }
  std::ofstream out(file);
  out << fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' "
      "font-size='12' fill='#1f2328'>\n<rect width='100%' height='100%' "
      "fill='white'/>\n{}{}</svg>\n",
      kWidth, y + 30, axis, rows);
  Require(out.flush().good(), "cannot write " + file);
}

}  // namespace qs::bench
