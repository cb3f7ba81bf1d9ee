// The three kinds of read: how memory answers each, and how the node's reply does.
//
// FromMemory returns what the caller gets, or kNotInMemory. TakeReply reads the rest of a reply
// that is no error, and returns QS_OK or a failure of the connection.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "lib/attach/connection.h"
#include "lib/attach/errors.h"
#include "lib/attach/session.h"
#include "lib/util/inline_hash.h"

namespace qs::internal::attach {

// Where the caller wants values.
struct Output {
  char* buffer;
  size_t capacity;
  size_t* size;
  uint64_t* index;  // May be null.

  int Finish(int code, size_t bytes, uint64_t at) const {
    *size = bytes;
    if (bytes > capacity) [[unlikely]] {
      return Fail(QS_TOO_SMALL, "the answer takes %zu bytes, and the buffer has %zu", bytes,
                  capacity);
    }
    if (index != nullptr) *index = at;
    return code;
  }
};

struct Found {
  size_t size = 0;
  uint64_t index = 0;
};

// Looks in the hot table, and copies the value to `offset` in the buffer if it fits there. It gives
// QS_ABSENT only if the table's `completeness`, from before the read began, still holds.
inline int FindValue(const Session& session, std::string_view key, uint64_t hash,
                     uint64_t completeness, const Output& out, size_t offset, Found& found) {
  const auto copy = [&](const hot::ItemHeader& header, const char* from, size_t size) {
    found = {size, header.index};
    if (size != 0 && offset + size <= out.capacity) CopyRacily(out.buffer + offset, from, size);
  };
  const hot::Held held = session.table.Find(key, hash, Form::kDecoded, copy);
  if (held == hot::Held::kYes) [[likely]] {
    session.samples->Note(hash);
    return QS_FOUND;
  }
  if (held == hot::Held::kDamaged) {
    return Fail(QS_DAMAGED, "the node's memory is damaged: an item lies outside its hot table");
  }
  const bool proven =
      held == hot::Held::kNo && completeness != 0 && session.header->completeness() == completeness;
  return proven ? QS_ABSENT : kNotInMemory;
}

struct GetFirstQuery {
  static constexpr Call kCall = Call::kGetFirst;

  int FromMemory(const Session& session) const;
  int TakeReply(const Reply& reply, Connection& connection, int64_t deadline) const;

  Keys keys;
  size_t* position;
  Output out;
};

// A read of one key. The node has no call for that, so it is asked for the first of a list of one.
struct GetQuery : GetFirstQuery {
  // For a key that the filter has not ruled out.
  static int FromTable(const Session& session, std::string_view key, uint64_t hash,
                       const Output& out) {
    Found found;
    int code = FindValue(session, key, hash, /*completeness=*/0, out, 0, found);
    if (code == kNotInMemory) [[unlikely]] {
      // A miss proves the key absent only if the table was complete before the search began, so
      // that takes a second search. Completeness is not read before the first, because every commit
      // changes its cache line, and hits would pay for that.
      const uint64_t completeness = session.header->completeness();
      if (completeness != 0) code = FindValue(session, key, hash, completeness, out, 0, found);
    }
    return code == QS_FOUND ? out.Finish(code, found.size, found.index) : code;
  }

  int FromMemory(const Session& session) const {
    const uint64_t hash = InlineHash(keys[0]);
    return session.filter.Excludes(hash) ? QS_ABSENT : FromTable(session, keys[0], hash, out);
  }
};

struct GetManyQuery {
  static constexpr Call kCall = Call::kGetMany;

  int FromMemory(const Session& session) const;
  int TakeReply(const Reply& reply, Connection& connection, int64_t deadline) const;

  Keys keys;
  qs_value* values;
  Output out;
};

}  // namespace qs::internal::attach
