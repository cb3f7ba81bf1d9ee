// The serve command.
#pragma once

#include <string>

#include "cli/commands.h"
#include "serve/resolve.h"

namespace qs::program {

struct ServeArgs {
  Layer flags;  // With the variables that stand in for them.
  std::string config_file;
  bool check = false;
  bool list_settings = false;
};

// Blocks until a signal. Call it before any thread is started.
Outcome RunServe(const ServeArgs& args);

}  // namespace qs::program
