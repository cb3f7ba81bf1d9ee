// For hosts that serve a node over a protocol of their own, from an event loop. See also
// <qs/listener.h>, and AccessPolicy in <qs/security.h>.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "qs/batch.h"
#include "qs/node.h"

namespace qs {

// Reads that never wait for a disk or the network, and allocate nothing once the caller's buffer
// has grown. It costs nothing to make one for each request. Not thread-safe.
class MemoryReader {
 public:
  // kUnknown means that the same read on the node is needed, which also reports any error.
  enum class Answer : uint8_t { kAbsent, kFound, kUnknown };

  // `node` must outlive this.
  explicit MemoryReader(Node& node, const ReadOptions& options = {});

  // Starts to load what reads of `keys` will need, so that their cache misses overlap.
  void Prefetch(std::span<const std::string_view> keys) const;

  // Makes all later answers those of one index, the current one. A key that is written meanwhile
  // is kUnknown.
  void PinIndex();

  // `entry.bytes` gets the decoded value. The other members describe the value as it is stored.
  // Unless the key is found, `entry` is unspecified.
  Answer Get(std::string_view key, StoredEntry& entry) { return Find(key, true, entry); }
  // The same without the decoding.
  Answer GetStored(std::string_view key, StoredEntry& entry) { return Find(key, false, entry); }

 private:
  Answer Find(std::string_view key, bool decoded, StoredEntry& entry);

  internal::Core& core_;
  const ReadOptions options_;
  bool usable_;
  std::optional<Index> pinned_;
  uint64_t era_ = 0;
};

// Writer::Write for a node of any class, such as a Replica that was promoted while it ran.
// FailedPrecondition unless the node is a root now.
absl::StatusOr<Index> WriteTo(Node& node, const Batch& batch);

}  // namespace qs
