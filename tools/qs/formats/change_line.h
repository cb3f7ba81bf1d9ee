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
inline std::string ChangeLine(Index index, std::string_view event, std::string_view key,
                              const std::string* value, bool json) {
  if (!json) {
    return fmt::format("{}\t{}\t{}{}\n", index, event, Escape(key),
                       value != nullptr ? "\t" + Escape(*value) : "");
  }
  JsonObject line = JsonObject().Number("index", index).Text("event", event).Bytes("key", key);
  if (value != nullptr) line.Bytes("value", *value);
  return line.ToLine();
}

}  // namespace qs::program
