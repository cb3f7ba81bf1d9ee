#include "lib/attach/queries.h"

#include "lib/memory/group_lookup.h"

namespace qs::internal::attach {
namespace {

// The index at which several keys are read, with what must be checked afterwards.
struct Moment {
  explicit Moment(const SharedHeader& header)
      : completeness(header.completeness()), era(header.era()), index(header.index) {}

  // A value that is current, and was written no later than the index, was current there too.
  int Find(const Session& session, std::string_view key, uint64_t hash, const Output& out,
           size_t offset, Found& found) const {
    const int code = FindValue(session, key, hash, completeness, out, offset, found);
    return code == QS_FOUND && found.index > index ? kOvertaken : code;
  }

  static constexpr int kOvertaken = -102;

  const uint64_t completeness;
  const uint64_t era;
  const uint64_t index;
};

// Calls `read(moment)` until no commit or resync has overtaken it.
template <typename Read>
int AtOneIndex(const Session& session, const Read& read) {
  constexpr int kTries = 3;
  for (int tries = 0; tries < kTries; ++tries) {
    const Moment moment(*session.header);
    const int code = read(moment);
    if (code != Moment::kOvertaken && session.header->StillIs(moment.era)) return code;
  }
  return kNotInMemory;
}

// An empty value must not look absent, even where the caller has given no buffer.
const void* ValueAt(const Output& out, size_t offset) {
  return out.buffer != nullptr && offset <= out.capacity ? out.buffer + offset : "";
}

}  // namespace

[[gnu::flatten]] int GetFirstQuery::FromMemory(const Session& session) const {
  return AtOneIndex(session, [&](const Moment& moment) -> int {
    for (size_t i = 0;; ++i) {
      uint64_t hash = 0;
      i = FirstCandidate(session.filter, session.table, keys, i, moment.index, hash);
      if (i == keys.size()) return QS_ABSENT;
      Found found;
      const int code = moment.Find(session, keys[i], hash, out, 0, found);
      if (code == QS_ABSENT) continue;
      *position = i;
      return code == QS_FOUND ? out.Finish(code, found.size, found.index) : code;
    }
  });
}

int GetFirstQuery::TakeReply(const Reply& reply, Connection& connection, int64_t deadline) const {
  const bool sent = reply.code == QS_FOUND && reply.size <= out.capacity;
  if (reply.bytes != (sent ? reply.size : 0) ||
      (reply.code == QS_FOUND && reply.position >= keys.size())) {
    return connection.RejectReply();
  }
  *position = reply.position;
  return connection.Receive(out.buffer, reply.bytes, deadline);
}

[[gnu::flatten]] int GetManyQuery::FromMemory(const Session& session) const {
  return AtOneIndex(session, [&](const Moment& moment) {
    size_t bytes = 0;
    int code = QS_OK;
    const auto absent = [&](size_t i) { values[i] = {}; };
    const auto find = [&](size_t i, uint64_t hash) {
      Found found;
      code = moment.Find(session, keys[i], hash, out, bytes, found);
      values[i] =
          code == QS_FOUND ? qs_value{ValueAt(out, bytes), found.size, found.index} : qs_value{};
      bytes += values[i].size;
      return code >= 0;
    };
    const auto expect = [](uint64_t /*hash*/) {};
    const bool whole =
        LookUpEach(session.filter, session.table, keys, moment.index, absent, expect, find);
    return whole ? out.Finish(QS_OK, bytes, moment.index) : code;
  });
}

int GetManyQuery::TakeReply(const Reply& reply, Connection& connection, int64_t deadline) const {
  if (reply.size > out.capacity) return reply.bytes == 0 ? QS_OK : connection.RejectReply();
  if (reply.bytes != keys.size() * sizeof(ValueHeader) + reply.size)
    return connection.RejectReply();
  size_t bytes = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    ValueHeader value;
    if (const int code = connection.Receive(&value, sizeof(value), deadline)) return code;
    values[i] = {};
    if (value.size == kAbsent) continue;
    if (value.size > reply.size - bytes) return connection.RejectReply();
    values[i] = {ValueAt(out, bytes), value.size, value.index};
    bytes += value.size;
  }
  return connection.Receive(out.buffer, reply.size, deadline);
}

}  // namespace qs::internal::attach
