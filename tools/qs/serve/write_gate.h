// Which requests may write over HTTP, beyond what their credentials allow.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "http/message.h"
#include "serve/settings.h"

namespace qs::program {

class WriteGate {
 public:
  explicit WriteGate(const Settings& settings);

  // PermissionDenied, with the remedy.
  absl::Status Check(const HttpRequest& request) const;

 private:
  bool authenticates_;
  absl::Status closed_;  // Why no request may write.
  // The listener trusts whoever reaches it, and the operator has not said that it should.
  bool is_wary_;
  std::string host_;  // Empty for a unix socket.
};

}  // namespace qs::program
