// What an attached reader and a node say on their socket. Both are on one host, so the structs are
// sent as they are. A reader sends one request at a time, and the first is a greeting. This must
// stay as it is when the layout of the memory changes, since it is what old readers then use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "qs/attach.h"

namespace qs::internal::attach {

inline constexpr uint32_t kMagic = 0x31617371;  // "qsa1"
inline constexpr int64_t kNoLimit = INT64_MAX;
inline constexpr uint64_t kAbsent = UINT64_MAX;
// A longer key is cut to this, which is still too long to exist.
inline constexpr size_t kMostKeyBytes = 4097;

enum class Call : uint32_t { kGreet = 1, kPosition, kGetFirst, kGetMany };

// It is followed by `bytes` more: `count` sizes of 4 bytes, and then the keys. A greeting's one key
// is the name of the database.
struct Request {
  uint32_t magic = kMagic;
  Call call = Call::kGreet;
  uint32_t count = 0;
  uint32_t bytes = 0;
  int64_t timeout_micros = 0;
  uint64_t capacity = 0;  // Values that take more are not sent.
  uint64_t owner = 0;     // In a greeting: the one whose memory the reader has already.
};

// It is followed by `bytes` more: the text of an error, a Greeting, the one value, or a ValueHeader
// for each key and then the values.
struct Reply {
  int32_t code = QS_OK;
  uint32_t position = 0;  // Of the key that was found.
  uint64_t bytes = 0;
  uint64_t size = 0;   // Of the values, sent or not.
  uint64_t index = 0;  // Of the one value, or at which all were read.

  // The node after the read, as in SharedHeader.
  uint64_t database = 0;
  uint64_t generation = 0;
  uint64_t node_index = 0;
  uint64_t ready = 0;
  int64_t fresh_at = 0;
};

struct ValueHeader {
  uint64_t size = kAbsent;
  uint64_t index = 0;
};

// Unless the reader has them, it brings two descriptors: of the tables, and of the read samples.
struct Greeting {
  uint64_t owner = 0;  // Random for each database of each AttachServer.
  uint64_t layout = 0;
  int64_t clock_micros = 0;  // The node's CLOCK_BOOTTIME, which a time namespace may shift.
  int64_t max_age_micros = kNoLimit;
};

}  // namespace qs::internal::attach
