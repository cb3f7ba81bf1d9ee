// Clients that each send a server one request at a time, and what that costs.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <future>
#include <utility>
#include <vector>

#include "bench/support/measure.h"
#include "bench/support/process.h"

namespace qs::bench {

// The figures cover all the rounds so far, so that two servers can take turns.
class ClosedLoop {
 public:
  ClosedLoop(const char* name, pid_t server) : name_(name), server_(server) {}

  // `request` makes one request and waits for its answer. Each client gets a thread.
  void AddClient(std::function<void()> request) { clients_.push_back(std::move(request)); }

  void RunRound(double seconds) {
    server_cpu_seconds_ -= Usage::Of(server_).cpu_seconds;
    client_cpu_seconds_ -= Usage::Of(getpid()).cpu_seconds;
    const Stopwatch watch;
    std::vector<std::future<size_t>> counts;
    counts.reserve(clients_.size());
    for (const std::function<void()>& request : clients_) {
      counts.push_back(std::async(std::launch::async, [&] {
        size_t requests = 0;
        for (; watch.seconds() < seconds; ++requests) request();
        return requests;
      }));
    }
    for (std::future<size_t>& count : counts) requests_ += count.get();
    seconds_ += watch.seconds();
    server_cpu_seconds_ += Usage::Of(server_).cpu_seconds;
    client_cpu_seconds_ += Usage::Of(getpid()).cpu_seconds;
  }

  const char* name() const { return name_; }
  pid_t server() const { return server_; }
  double requests_per_second() const { return Ratio(requests_, seconds_); }
  // The CPU time for one request.
  double server_micros() const { return 1e6 * Ratio(server_cpu_seconds_, requests_); }
  double client_micros() const { return 1e6 * Ratio(client_cpu_seconds_, requests_); }

 private:
  const char* name_;
  pid_t server_;
  std::vector<std::function<void()>> clients_;
  size_t requests_ = 0;
  double seconds_ = 0;
  double server_cpu_seconds_ = 0;
  double client_cpu_seconds_ = 0;
};

}  // namespace qs::bench
