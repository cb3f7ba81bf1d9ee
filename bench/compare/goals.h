// What qs aims for, and what a run measured.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bench/support/table.h"
#include "fmt/core.h"

namespace qs::bench {

// A goal may have one figure for each role. Those that miss it are printed in bold.
class Goals {
 public:
  void AtLeast(const std::string& what, double goal, const std::vector<double>& figures) {
    Add(what, fmt::format("at least {}", goal), figures, [=](double x) { return x >= goal; });
  }
  void AtMost(const std::string& what, double goal, const std::vector<double>& figures) {
    Add(what, fmt::format("at most {}", goal), figures, [=](double x) { return x <= goal; });
  }
  void Print() const { table_.Print(); }

 private:
  template <typename Met>
  void Add(const std::string& what, const std::string& goal, const std::vector<double>& figures,
           Met met) {
    std::string cell;
    for (const double figure : figures) {
      cell += fmt::format("{0}{1}{2}{1}", cell.empty() ? "" : ", ", met(figure) ? "" : "**",
                          Figure(figure));
    }
    if (!cell.empty()) table_.Add({what, goal, cell});
  }

  Table table_{{"", "goal", "measured"}};
};

}  // namespace qs::bench
