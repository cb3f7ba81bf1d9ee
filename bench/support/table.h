// Figures as Markdown, ready for the docs.
#pragma once

#include <string>
#include <vector>

namespace qs::bench {

class Table {
 public:
  using Row = std::vector<std::string>;

  explicit Table(Row header) : rows_{std::move(header)} {}

  void Add(Row row) { rows_.push_back(std::move(row)); }
  void Print() const;

 private:
  std::vector<Row> rows_;
};

// Whole numbers with commas, and small ones with two or three digits that count.
std::string Figure(double value);

}  // namespace qs::bench
