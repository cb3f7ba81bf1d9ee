// Running a command that the user gave.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace qs::program {

// Runs `command` with /bin/sh and no standard input, and waits for its end. `variable` is one more
// NAME=VALUE for its environment. An interrupt of this process is passed on.
absl::Status RunInShell(std::string command, std::string variable);

}  // namespace qs::program
