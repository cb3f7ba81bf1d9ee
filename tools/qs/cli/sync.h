// import --sync: making the keys under a prefix equal a file.
#pragma once

#include "cli/commands.h"
#include "cli/import_source.h"
#include "cli/target.h"

namespace qs::program {

Outcome Sync(const Target& target, const ImportArgs& args, ImportSource& source);

}  // namespace qs::program
