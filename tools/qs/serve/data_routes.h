// The HTTP API: /v1/kv, /v1/first, /v1/scan and /v1/current.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "http/message.h"
#include "qs/node.h"
#include "qs/security.h"
#include "serve/held_snapshots.h"
#include "serve/long_polls.h"
#include "util/worker_pool.h"

namespace qs::program {

using Nodes = std::map<std::string, Node*>;

// Told of each response. `route` is one of a few fixed words.
using RequestObserver =
    std::function<void(std::string_view route, int status, absl::Duration took)>;

class DataRoutes {
 public:
  // `nodes` must outlive this.
  DataRoutes(const Nodes& nodes, std::unique_ptr<AccessPolicy> access, absl::Duration read_timeout,
             RequestObserver observer);

  // An HttpHandler.
  void Handle(HttpRequest request, HttpResponder respond);

  // Answers the long polls that are held, and later ones at once.
  void ReleaseLongPolls();
  size_t HeldLongPolls(const std::string& database);

 private:
  using Read = std::function<absl::StatusOr<HttpResponse>(absl::Duration timeout, bool retry)>;

  absl::Status Route(std::string_view route, HttpRequest request, const HttpResponder& respond);
  void RunRead(const Read& read, const HttpResponder& respond);

  const Nodes nodes_;
  const std::unique_ptr<AccessPolicy> access_;
  const absl::Duration read_timeout_;
  const RequestObserver observer_;
  std::map<std::string, LongPolls> polls_;
  std::map<std::string, HeldSnapshots> snapshots_;
  WorkerPool patient_{32};  // For reads that may wait for a replica.
  WorkerPool prompt_{4};  // For those that may not. It feeds `patient_`, so it is destroyed first.
};

}  // namespace qs::program
