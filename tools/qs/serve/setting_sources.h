// Reading settings from the environment and a YAML file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "serve/settings.h"

namespace qs::program {

// A setting as somebody gave it.
struct Given {
  std::vector<std::string> values;
  std::string origin;  // "--listen", "QS_LISTEN" or "qs.yaml, line 3: listen".
};
using Layer = std::map<const Setting*, Given>;

struct ConfigFile {
  Layer top;
  std::map<std::string, Layer> databases;
};

// Adds a warning for each QS_ variable that resembles no setting.
absl::StatusOr<Layer> ReadEnvironment(std::vector<std::string>& warnings);
absl::StatusOr<ConfigFile> ReadConfigFile(const std::string& path);

}  // namespace qs::program
