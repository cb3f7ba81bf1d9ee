// Settling each setting from its sources, and checking them together.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "serve/setting_sources.h"

namespace qs::program {

struct ResolvedSettings {
  Settings process;
  // By name. In these, `dir` is the database's own directory.
  std::map<std::string, Settings> databases;
  // The process is one cache, and its databases' settings are all alike.
  bool is_cache = false;
  std::vector<std::string> warnings;
  // All of it as a file for --config, with the origin of each value that is not a default.
  std::string yaml;
};

// `overrides`, from flags and their variables, beat a database's section of the file, which beats
// the file's top level. Only a section's `dir` cannot be overridden. `config_file` may be empty.
absl::StatusOr<ResolvedSettings> ResolveSettings(const Layer& overrides,
                                                 const std::string& config_file);

}  // namespace qs::program
