// The HTTP API: who may call which route, and the routes that read.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "http/message.h"
#include "http/session.h"
#include "qs/node.h"
#include "qs/security.h"
#include "serve/databases.h"
#include "serve/held_snapshots.h"
#include "serve/long_polls.h"
#include "serve/read_pool.h"
#include "serve/settings.h"
#include "serve/watch_streams.h"
#include "serve/write_gate.h"
#include "util/worker_pool.h"

namespace qs::program {

// Told of each response. `route` is one of a few fixed words.
using RequestObserver =
    std::function<void(std::string_view route, int status, absl::Duration took)>;

class DataRoutes {
 public:
  // `nodes` must outlive this.
  DataRoutes(const Nodes& nodes, std::unique_ptr<AccessPolicy> access, const Settings& settings,
             RequestObserver observer);

  HttpHandlers handlers();
  // Call it on the server's thread, at least once a second.
  void Tick();

  // Answers the long polls and ends the watches that are held, and later ones at once.
  void ReleaseWaiters();
  size_t HeldLongPolls(const std::string& database);

 private:
  struct Database {
    Database(Node& node, absl::Duration cursor_timeout)
        : node(node), polls(node), snapshots(cursor_timeout) {}

    Node& node;
    LongPolls polls;
    HeldSnapshots snapshots;
  };

  bool TryAnswer(const HttpRequest& request, HttpResponse& response);
  bool AdmitWrite(const HttpRequest& request, HttpResponse& refusal);
  void Handle(HttpRequest request, HttpResponder respond);

  absl::Status CheckReader(const HttpRequest& request);
  absl::StatusOr<Grant> CheckWriter(const HttpRequest& request);
  absl::StatusOr<Database*> Find(const HttpRequest& request);
  absl::Status RouteRead(std::string_view route, HttpRequest request, const HttpResponder& respond);
  absl::Status RouteWrite(std::string_view route, HttpRequest request,
                          const HttpResponder& respond);

  const std::unique_ptr<AccessPolicy> access_;
  const WriteGate write_gate_;
  const RequestObserver observer_;
  std::map<std::string, Database, std::less<>> databases_;
  WatchStreams watches_;
  ReadPool reads_;
  WorkerPool writes_{32};  // Each waits for a sync, which all that wait together share.
};

}  // namespace qs::program
