// Where S3 is and where its credentials come from, by AWS's environment variables and files.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "lib/ext/http/http_client.h"

namespace qs::internal {

struct AwsKeys {
  std::string id;
  std::string secret;
  std::string session_token = {};
  absl::Time expires = absl::InfiniteFuture();
};

// Fetches keys. It may block until it is cancelled.
using AwsKeySource = std::function<absl::StatusOr<AwsKeys>(const CancellationToken&)>;

struct AwsConfig {
  // Reads the environment and perhaps the profile's files, but runs nothing and asks no server.
  static absl::StatusOr<AwsConfig> Load();

  std::string region;
  std::string s3_endpoint;  // Without a slash at the end. Empty for Amazon's.
  HttpOptions s3_http;
  // Exactly one of these two is set.
  std::optional<AwsKeys> fixed_keys;
  AwsKeySource key_source;
};

// The host name of one of Amazon's own services, such as "s3".
std::string AwsHost(const std::string& service, const std::string& region);

// Whether secrets may be exchanged with a URL: by TLS, or with this machine or its own link.
bool IsSafeForSecrets(const std::string& url);

}  // namespace qs::internal
