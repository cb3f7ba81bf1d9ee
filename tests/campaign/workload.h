// Writers, readers and watchers that check every answer as it comes.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <thread>
#include <vector>

#include "tests/campaign/attached_checker.h"
#include "tests/campaign/fleet.h"

namespace qs::campaign {

struct Tally {
  struct Reads {
    uint64_t answered = 0;
    uint64_t failed = 0;
  };
  std::map<std::string, Reads> by_host;
  std::map<std::string, Reads> by_call;
  uint64_t keys = 0;  // The answers' keys, found or absent.
  uint64_t writes = 0;
  uint64_t watch_batches = 0;
  uint64_t watch_resets = 0;

  Reads reads() const;
  // An error is never a wrong answer, so a run must also show that enough went right.
  absl::Status CheckEnough() const;
};

// Runs from construction to destruction. Thread-safe.
class Workload {
 public:
  Workload(Fleet& fleet, uint64_t seed);
  ~Workload();

  // With no fault in force: waits until more writes have gone in and every node has answered more.
  absl::Status AwaitProgress() const;
  // With no fault in force: waits until the tally is enough. Until then it may be short by chance,
  // as of a rare kind of call on a slow machine.
  absl::Status AwaitEnough() const;
  // Pauses the writers, and waits until every node, attached reader and watcher has all that was
  // written.
  absl::Status Converge();

  // The quickest reader rests while it has made this many reads, which leaves the cores to the
  // rest.
  void SetQuickReads(uint64_t count) { quick_reads_ = count; }

  // The first breach of the contract.
  absl::Status verdict() const;
  Tally tally() const;

 private:
  static constexpr absl::Duration kAfterError = absl::Milliseconds(2);

  class ReadLoop;
  struct WatchProgress {
    WatchOptions options;
    Point reached;
  };

  void Write(Index number, Dice dice);
  // With `from_memory`, it reads only as long as memory answers, and so many times more.
  void Read(uint64_t seed, bool from_memory);
  void ReadAttached(AttachedChecker& checker, Dice dice);
  void Watch(WatchProgress& progress, Dice dice);
  absl::Status WatchOn(const Session& session, WatchChecker& checker, WatchProgress& progress,
                       absl::Duration stay);
  void Report(const Host& host, const absl::Status& status);

  Fleet& fleet_;
  History& history_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> paused_ = false;
  std::atomic<uint64_t> quick_reads_ = UINT64_MAX;
  std::shared_mutex writing_;
  mutable std::mutex mu_;
  absl::Status verdict_;
  Tally tally_;
  std::vector<WatchProgress> watches_;
  const std::vector<const Host*> attachable_ = fleet_.attachable_hosts();
  std::deque<AttachedChecker> attached_;
  std::vector<std::thread> threads_;
};

}  // namespace qs::campaign
