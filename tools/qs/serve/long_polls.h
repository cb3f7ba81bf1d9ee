// Requests that wait for one database's index to move. One thread holds them all.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "qs/node.h"
#include "util/generation.h"

namespace qs::program {

// Thread-safe.
class LongPolls {
 public:
  using Done = std::function<void(const Position&)>;

  explicit LongPolls(Node& node) : node_(node), thread_([this] { Run(); }) {}
  LongPolls(const LongPolls&) = delete;
  LongPolls& operator=(const LongPolls&) = delete;
  ~LongPolls();

  // Calls `done` once the node is ready and past `after` or in another generation, or after
  // `timeout`. Never blocks.
  void Add(Index after, Generation generation, absl::Duration timeout, Done done);

  // Ends the polls that are held, and later ones at once.
  void Release();

  size_t held();

 private:
  using Clock = std::chrono::steady_clock;
  struct Poll {
    bool IsOver(const Position& position, Clock::time_point now) const;

    Index after;
    Generation generation;
    Clock::time_point deadline;
    Done done;
  };

  void Run();

  Node& node_;
  std::mutex mu_;
  std::condition_variable changed_;
  std::vector<Poll> polls_;
  bool released_ = false;
  std::thread thread_;
};

}  // namespace qs::program
