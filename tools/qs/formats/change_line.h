// The lines that watch and history print.
#pragma once

#include <string>
#include <string_view>

#include "fmt/core.h"
#include "formats/json.h"
#include "qs/types.h"
#include "util/text.h"

namespace qs::program {

// `value` is null for a delete, and if only keys are wanted.
inline JsonObject ChangeJson(Index index, std::string_view event, std::string_view key,
                             const std::string* value) {
  JsonObject object = JsonObject().Number("index", index).Text("event", event).Bytes("key", key);
  if (value != nullptr) object.Bytes("value", *value);
  return object;
}

inline std::string ChangeLine(Index index, std::string_view event, std::string_view key,
                              const std::string* value, bool json) {
  if (json) return ChangeJson(index, event, key, value).ToLine();
  return fmt::format("{}\t{}\t{}{}\n", index, event, Escape(key),
                     value != nullptr ? "\t" + Escape(*value) : "");
}

}  // namespace qs::program
