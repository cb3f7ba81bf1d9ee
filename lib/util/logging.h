#pragma once

#include <string_view>

#include "lib/util/status.h"
#include "qs/types.h"

namespace qs::internal {

// Replaces control characters, since the line may quote a peer.
inline void Log(const Logger& logger, LogLevel level, std::string line) {
  if (!logger) return;
  for (char& c : line) {
    if (static_cast<unsigned char>(c) < ' ' || c == '\x7f') c = '?';
  }
  logger(level, line);
}

}  // namespace qs::internal
