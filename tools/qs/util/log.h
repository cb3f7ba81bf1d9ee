// The server's log, on standard error.
#pragma once

#include <string_view>

#include "qs/node.h"

namespace qs::program {

// `level` is "debug", "info", "warning" or "error".
void SetLogLevel(std::string_view level);

// Writes exactly one line, whatever bytes `message` has. Thread-safe.
void Log(LogLevel level, std::string_view message);

}  // namespace qs::program
