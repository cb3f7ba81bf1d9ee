// The admin listener: /healthz, /readyz and /metrics.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "http/message.h"
#include "prometheus/histogram.h"
#include "qs/archive_cache.h"
#include "serve/data_routes.h"
#include "util/worker_pool.h"

namespace qs::program {

// It answers from before the databases open until they close. Thread-safe.
class AdminRoutes {
 public:
  // Both must stay alive while requests can arrive. `data` is null without an HTTP listener.
  void SetServing(const Nodes& nodes, DataRoutes* data);
  void SetServing(ArchiveCache& cache);
  void SetDraining();

  // Why the process should get no traffic, if it should not.
  absl::Status Readiness();

  // A RequestObserver.
  void Observe(std::string_view route, int status, absl::Duration took);

  // An HttpHandler.
  void Handle(const HttpRequest& request, HttpResponder respond);

  // Waits for scrapes in progress.
  void Stop() { scrapes_.reset(); }

 private:
  std::string Metrics();

  std::mutex mu_;
  Nodes nodes_;
  DataRoutes* data_ = nullptr;
  ArchiveCache* cache_ = nullptr;
  bool draining_ = false;
  std::map<std::pair<std::string_view, int>, prometheus::Histogram> latencies_;
  // Statistics may wait for a disk, which the probes must not.
  std::optional<WorkerPool> scrapes_{1};
};

}  // namespace qs::program
