// The admin listener: /healthz, /readyz and /metrics.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "http/message.h"
#include "qs/archive_cache.h"
#include "qs/metrics.h"
#include "qs/server.h"
#include "serve/credentials.h"
#include "serve/data_routes.h"
#include "util/worker_pool.h"

namespace qs::program {

// It answers from before the databases open until they close. Thread-safe.
class AdminRoutes {
 public:
  explicit AdminRoutes(const ResolvedSettings& resolved) : certificates_(resolved) {}

  // `source` is a Server, an AttachServer or a Listener, which must stay alive while requests can
  // arrive. Unless it is `for_probes`, the process is ready only while it is healthy.
  template <typename Source>
  void AddListener(std::string name, Source& source, bool for_probes = false) {
    const auto health = [&source, for_probes] {
      return for_probes ? absl::OkStatus() : source.Health();
    };
    const auto report = [&source, name = std::move(name)](Metrics& metrics) {
      if constexpr (std::is_base_of_v<Server, Source>) {
        metrics.AddServer(name, source);
      } else {
        metrics.AddListener(name, source.Stats());
      }
    };
    const std::lock_guard lock(mu_);
    listeners_.push_back({health, report});
  }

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
  struct WatchedListener {
    std::function<absl::Status()> health;
    std::function<void(Metrics&)> report;
  };

  std::string Scrape();

  CertificateExpiries certificates_;  // Only the one thread for scrapes uses it.
  std::mutex mu_;
  std::vector<WatchedListener> listeners_;
  Nodes nodes_;
  DataRoutes* data_ = nullptr;
  ArchiveCache* cache_ = nullptr;
  bool draining_ = false;
  std::map<std::pair<std::string_view, int>, MetricSample> latencies_;
  // Statistics may wait for a disk, which the probes must not.
  std::optional<WorkerPool> scrapes_{1};
};

}  // namespace qs::program
