// Reading settings from a YAML file, and finding slips in the environment.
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

// Fails for a QS_ variable that is almost a setting, and returns a warning for each that resembles
// none. Those that Kubernetes sets for a Service pass in silence.
absl::StatusOr<std::vector<std::string>> CheckEnvironment();
absl::StatusOr<ConfigFile> ReadConfigFile(const std::string& path);

}  // namespace qs::program
