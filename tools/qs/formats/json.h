// Writing JSON objects, and reading JSON Lines.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "formats/record.h"
#include "qs/scan.h"
#include "qs/stats.h"
#include "util/io.h"

namespace qs::program {

// Bytes that are not UTF-8 become U+FFFD.
std::string JsonString(std::string_view text);

// Fields keep the order in which they are added.
class JsonObject {
 public:
  JsonObject& Text(std::string_view name, std::string_view text);
  // Without loss: as text where that is possible, and otherwise as the field `name`_base64.
  JsonObject& Bytes(std::string_view name, std::string_view bytes);
  JsonObject& Number(std::string_view name, uint64_t number);
  JsonObject& Real(std::string_view name, double number);  // null unless finite.
  JsonObject& Bool(std::string_view name, bool value);
  JsonObject& Raw(std::string_view name, std::string_view json);

  std::string ToString() const { return "{" + fields_ + "}"; }
  std::string ToLine() const { return "{" + fields_ + "}\n"; }

 private:
  std::string fields_;
};

JsonObject ItemJson(const Item& item, bool key_only);
JsonObject PositionJson(const Position& position);

// One line of an export.
std::string JsonLine(const Item& item, absl::Time expires);

// Reads one object. A value that is not a string is taken as the JSON text that spells it, so no
// number is rounded.
absl::StatusOr<Record> ParseJsonRecord(std::string_view text, const Columns& columns);

// Whether that object has a field that ParseJsonRecord ignores.
bool HasOtherFields(std::string_view text, const Columns& columns);

// Reads one such object a line.
absl::Status ReadJsonLines(Input& input, const Columns& columns, const RecordVisitor& visit);

}  // namespace qs::program
