// AWS's shared config and credentials files.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace qs::internal {

// By lowercase name. A setting nested under another is named "outer.inner".
using AwsSettings = std::map<std::string, std::string>;

// The settings of the sections with this header, such as "profile prod". A line that cannot be
// read is an error only if it could be theirs. No message quotes the text, which holds secrets.
absl::StatusOr<AwsSettings> ReadAwsSection(std::string_view text, const std::string& header);

struct AwsProfile {
  std::string name;
  // A missing file, or an empty path, holds nothing.
  std::string config_file;
  std::string credentials_file;

  // The credentials file's settings win. Those of its "services" section are nested under theirs.
  absl::StatusOr<AwsSettings> Load() const;
};

}  // namespace qs::internal
