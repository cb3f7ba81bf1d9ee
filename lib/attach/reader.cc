#include "lib/attach/reader.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <ctime>

#include "lib/attach/interruption.h"

namespace qs::internal::attach {
namespace {

void Sleep(int64_t deadline, int64_t most) {
  const timespec time = Until(deadline, most);
  nanosleep(&time, nullptr);
}

int MustAskNode() { return Fail(kTryAgain, "the answer is not in memory"); }

}  // namespace

int Reader::Open(std::string_view path, std::string_view database) {
  const int code = link_.Open(path, database, After(Now(), timeout_));
  return code == kTryAgain ? QS_UNAVAILABLE : code;
}

template <typename Attempt>
int Reader::Persist(Times times, const Attempt& attempt) {
  for (int64_t pause = 0;; pause = std::min(2 * pause + 100, 10 * kMillisecond)) {
    const Session* session = nullptr;
    int code = link_.Choose(times.deadline, session);
    if (code == QS_OK) code = attempt(*session);
    if (code != kTryAgain) return code;
    if (pause > 0) Sleep(times.deadline, pause);
    if (Now() >= times.deadline || Interruption::Ends(times.deadline)) {
      return Fail(QS_TIMEOUT, "timed out at %s: %s", link_.path(), LastErrorText().data());
    }
  }
}

int Reader::FindPosition(const Session& session, bool from_node, int64_t deadline,
                         Reply& position) {
  if (session.mapped() && !from_node) {
    position.fresh_at = session.header->fresh_at;  // First, so that the index is at least as new.
    const HistoryPosition at = session.header->position();
    position.generation = at.generation;
    position.node_index = at.index;
    position.ready = at.ready;
    return link_.IsCurrent(&session) ? QS_OK : MustAskNode();
  }
  if (Now() >= deadline) return MustAskNode();
  Connection connection;
  if (const int code = link_.Borrow(session, deadline, connection)) return code;
  if (const int code = connection.Ask({.call = Call::kPosition}, {}, position, deadline))
    return code;
  if (position.code != QS_OK || position.bytes != 0) return connection.RejectReply();
  return link_.Return(session, position, connection);
}

// The node writes its freshness to the shared memory only now and then, so the age found there may
// be too high. If it exceeds max_age by less than a second, or is unknown, a node that is alive is
// asked for the exact age before the read is refused.
int Reader::CheckAge(const Session& session, Times times) {
  constexpr int64_t kDoubt = kSecond;
  const int64_t max_age = MaxAgeOf(session);
  if (max_age == kNoLimit) return QS_OK;
  Reply position;
  if (const int code = FindPosition(session, false, times.deadline, position)) return code;
  int64_t age = session.AgeAt(times.start, position.fresh_at);
  const int64_t doubt = age == kNoLimit ? kDoubt : kDoubt - (age - max_age);
  if (age > max_age && doubt > 0 && session.mapped() && session.owner_alive()) {
    if (!times.may_wait()) return MustAskNode();
    const int64_t deadline = std::min(times.deadline, times.start + doubt);
    const int code = FindPosition(session, true, deadline, position);
    if (code == QS_OK) age = session.AgeAt(times.start, position.fresh_at);
    if (code == kTryAgain && Now() < deadline) return code;
  }
  if (age <= max_age) return QS_OK;
  if (age == kNoLimit) return Fail(QS_STALE, "the view is stale: its age is unknown");
  return Fail(QS_STALE,
              "the view is stale: its age is %" PRId64 " ms, above the max_age of %" PRId64 " ms",
              age / kMillisecond, max_age / kMillisecond);
}

template <typename Query>
int Reader::AskNode(const Session& session, const Query& query, int64_t deadline) {
  Connection connection;
  if (const int code = link_.Borrow(session, deadline, connection)) return code;
  Reply reply;
  const Request request = {.call = Query::kCall, .capacity = query.out.capacity};
  int code = connection.Ask(request, query.keys, reply, deadline);
  if (code == QS_OK && reply.code >= 0) code = query.TakeReply(reply, connection, deadline);
  if (code == QS_OK) code = link_.Return(session, reply, connection);
  if (code != QS_OK) return code;
  const bool has_values = reply.code == (Query::kCall == Call::kGetMany ? QS_OK : QS_FOUND);
  return has_values ? query.out.Finish(reply.code, reply.size, reply.index) : reply.code;
}

template <typename Query>
int Reader::Read(const Query& query, Waiting waiting) {
  const int64_t start = Now();
  const Times times = {start, waiting == Waiting::kAllowed ? After(start, timeout_) : start};
  const int code = Persist(times, [&](const Session& session) {
    // A read that has waited for the node is judged by the age of what it gets now.
    if (const int stale = CheckAge(session, {times.may_wait() ? Now() : start, times.deadline})) {
      return stale;
    }
    const int answer = session.mapped() ? query.FromMemory(session) : kNotInMemory;
    if (!link_.IsCurrent(&session)) return MustAskNode();
    if (answer != kNotInMemory) return answer;
    return times.may_wait() ? AskNode(session, query, times.deadline) : MustAskNode();
  });
  if (code != QS_TIMEOUT || waiting == Waiting::kAllowed) return code;
  return Fail(QS_WOULD_BLOCK, "the answer is not in memory");
}

template int Reader::Read(const GetQuery&, Waiting);
template int Reader::Read(const GetFirstQuery&, Waiting);
template int Reader::Read(const GetManyQuery&, Waiting);

int Reader::GetPosition(qs_position& out) {
  const int64_t start = Now();
  const Times times = {start, After(start, timeout_)};
  return Persist(times, [&](const Session& session) -> int {
    Reply position;
    if (const int code = FindPosition(session, false, times.deadline, position)) return code;
    const int64_t age = session.AgeAt(Now(), position.fresh_at);
    out = {position.generation, position.node_index,
           age == kNoLimit ? -1 : (age + kMillisecond - 1) / kMillisecond,
           position.ready != 0 ? 1 : 0, session.mapped() ? 1 : 0};
    return QS_OK;
  });
}

int Reader::WaitFor(uint64_t index, int64_t timeout) {
  const int64_t start = Now();
  const Times times = {start, After(start, timeout)};
  return Persist(times, [&](const Session& session) -> int {
    while (true) {
      const uint32_t announcements = session.mapped() ? session.header->announcements.load() : 0;
      Reply position;
      // Without a mapping, the position has to come over the socket. That gets a moment even if the
      // caller's timeout is zero, or such a call could never succeed.
      const int64_t deadline =
          std::max(times.deadline, After(start, std::min(timeout_.load(), kSecond)));
      if (const int code = FindPosition(session, false, deadline, position)) return code;
      if (position.ready != 0 && position.node_index >= index) return QS_OK;
      if (!session.mapped() || !session.owner_alive() || Now() >= times.deadline ||
          Interruption::Ends(times.deadline)) {
        if (position.ready == 0) return Fail(kTryAgain, "the node has not caught up yet");
        return Fail(kTryAgain, "waited for index %" PRIu64 ", but the node is at %" PRIu64, index,
                    position.node_index);
      }
      // The node's death wakes nobody, so the wait is short.
      const timespec wait = Until(times.deadline, 50 * kMillisecond);
      syscall(SYS_futex, &session.header->announcements, FUTEX_WAIT, announcements, &wait, nullptr,
              0);
    }
  });
}

}  // namespace qs::internal::attach
