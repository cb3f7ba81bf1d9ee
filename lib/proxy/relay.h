// The shared cache tier: a proxy answering other proxies' fetches, and learning from their misses.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "lib/db/core.h"
#include "lib/proxy/value_cache.h"
#include "lib/replication/historical_lookup.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Every proxy has one; it is idle unless other proxies name this one as a relay. Thread-safe.
class Relay final : public Component, public FetchServer {
 public:
  explicit Relay(ValueCache& values) : values_(values) {}

  absl::Status Serve(const Database& database, const v1::FetchRequest& request,
                     v1::FetchReply& reply, FetchResults* later) override;
  void Report(NodeStats& stats) override;

 private:
  void NoteMissed(const std::vector<FetchItem>& items);
  void AnswerRecentMisses(uint64_t after, v1::FetchReply& reply);

  ValueCache& values_;
  std::atomic<uint64_t> hits_ = 0;
  std::atomic<uint64_t> misses_ = 0;

  Mutex mu_;
  std::deque<std::string> missed_ ABSL_GUARDED_BY(mu_);  // The latest keys asked for.
  uint64_t missed_count_ ABSL_GUARDED_BY(mu_) = 0;
};

// Fetches what the relays say that this proxy's neighbours have just missed.
class Prefetcher final : public Component {
 public:
  Prefetcher(Core& core, ValueCache& values);

  void Start() override { job_.Request(); }
  void Report(NodeStats& stats) override { stats.prefetched_keys = prefetched_; }
  void Stop() override { job_.Stop(); }

 private:
  void Run();

  Core& core_;
  ValueCache& values_;
  std::atomic<uint64_t> prefetched_ = 0;
  Mutex mu_;
  std::vector<std::string> keys_ ABSL_GUARDED_BY(mu_);
  PeriodicTask job_;
};

}  // namespace qs::internal
