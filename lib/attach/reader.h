// A qs_reader: its options, and the steps from memory to the node that every read takes.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "lib/attach/clock.h"
#include "lib/attach/node_link.h"
#include "lib/attach/queries.h"

namespace qs::internal::attach {

enum class Waiting : bool { kForbidden, kAllowed };

// Functions that return an int give a code of <qs/attach.h>. Thread-safe.
class Reader {
 public:
  int Open(std::string_view path, std::string_view database);

  void set_timeout(int64_t micros) { timeout_ = micros; }
  void set_max_age(int64_t micros) { max_age_ = micros; }

  // The session if a read can go straight to its memory, with no look at the clock; otherwise null.
  const Session* ReadableAtOnce() const {
    const Session* const session = link_.current();
    const bool plain = session != nullptr && session->mapped() && MaxAgeOf(*session) == kNoLimit &&
                       session->owner_alive();
    return plain ? session : nullptr;
  }
  bool IsCurrent(const Session* session) const { return link_.IsCurrent(session); }

  // Defined for the three queries.
  template <typename Query>
  int Read(const Query& query, Waiting waiting);

  int GetPosition(qs_position& out);
  int WaitFor(uint64_t index, int64_t timeout);

 private:
  static constexpr int64_t kNodesDefault = -1;

  // The times of one call. One that may not wait has its deadline at its start.
  struct Times {
    int64_t start;
    int64_t deadline;
    bool may_wait() const { return deadline > start; }
  };

  int64_t MaxAgeOf(const Session& session) const {
    const int64_t own = max_age_.load(std::memory_order_relaxed);
    return own == kNodesDefault ? session.default_max_age : own;
  }

  // Calls `attempt(session)` until it returns something other than kTryAgain.
  template <typename Attempt>
  int Persist(Times times, const Attempt& attempt);
  template <typename Query>
  int AskNode(const Session& session, const Query& query, int64_t deadline);
  // From memory, unless `from_node` or there is none.
  int FindPosition(const Session& session, bool from_node, int64_t deadline, Reply& position);
  int CheckAge(const Session& session, Times times);

  NodeLink link_;
  std::atomic<int64_t> max_age_ = kNodesDefault;
  std::atomic<int64_t> timeout_ = 5 * kSecond;
};

}  // namespace qs::internal::attach
