// A chart of lookup times, as SVG.
#pragma once

#include <string>
#include <vector>

namespace qs::bench {

struct Bar {
  std::string group;
  std::string label;
  double nanoseconds = 0;
  bool own = false;  // It is one of qs's.
};

// Bars of one group must be neighbours. The scale is logarithmic.
void DrawChart(const std::string& title, const std::vector<Bar>& bars, const std::string& file);

}  // namespace qs::bench
