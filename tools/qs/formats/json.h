// Writing JSON objects.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "qs/scan.h"
#include "qs/stats.h"

namespace qs::program {

inline constexpr std::string_view kBase64Suffix = "_base64";
// Other fields are ignored, and many files have one called "expires" that means something else.
inline constexpr std::string_view kExpiresField = "qs_expires";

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

}  // namespace qs::program
