// A JSON or YAML document as a tree, and its leaves as records.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

// A document is held in memory, so it is bounded.
inline constexpr size_t kMaxDocumentBytes = size_t{256} << 20;

struct Value {
  enum class Kind : uint8_t {
    kScalar,
    kNull,   // JSON's.
    kMerge,  // YAML's key "<<", which brings in the members of other mappings.
    kList,
    kMapping,
  };

  Kind kind = Kind::kScalar;
  uint64_t line = 0;
  std::string text = {};           // Of a scalar, as it was typed.
  std::string_view spelling = {};  // Of a JSON list or mapping, with its brackets.
  // In a mapping, each name is followed by its value. A YAML alias gives a value several parents.
  std::vector<const Value*> children = {};
  // Both are measured as if every alias were written out.
  size_t nesting = 0;
  uint64_t expanded_bytes = 0;

  bool is_scalar() const { return kind != Kind::kList && kind != Kind::kMapping; }
  // The member of a mapping with this name in any case, or null.
  const Value* Find(std::string_view name) const;
};

// A parser builds it in the order of the text. Errors name a line of `input`.
class Document {
 public:
  Document(const Input& input, size_t text_bytes);

  // A list or mapping takes the values that are added until it is closed.
  absl::StatusOr<Value*> Add(Value::Kind kind, uint64_t line, std::string text = {});
  absl::StatusOr<Value*> Close();
  // Adds a value that is complete once more.
  absl::Status AddAlias(const Value& value, uint64_t line);

  const Value* root() const { return values_.empty() ? nullptr : &values_.front(); }

  // Visits each scalar, under the names and list positions that lead to it, joined by slashes. The
  // root must be a mapping.
  absl::Status Flatten(const RecordVisitor& visit) const;

 private:
  struct Member {
    std::string_view name;
    const Value* value;
  };

  absl::Status Attach(const Value& value, uint64_t line);
  absl::StatusOr<std::vector<Member>> MembersOf(const Value& mapping) const;
  absl::Status Flatten(const Value& value, const std::string& key,
                       const RecordVisitor& visit) const;

  const Input& input_;
  uint64_t max_expanded_bytes_;
  std::deque<Value> values_;
  std::vector<Value*> open_;
};

}  // namespace qs::program
