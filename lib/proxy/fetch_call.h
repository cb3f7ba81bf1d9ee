// The asking side of a value fetch: one batch of lookups at historical indexes, and its results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/db/value_source.h"
#include "lib/replication/link.h"

namespace qs::internal {

// One version of one key, in the history that `epoch` names.
struct FetchItem {
  ValueRef ref;
  uint64_t epoch = 0;
};

std::vector<FetchItem> ItemsOf(const Database& database, std::vector<ValueRef> refs);
// An error if the request asks for too much.
absl::StatusOr<std::vector<FetchItem>> ItemsOf(const v1::FetchRequest& request);

// The stored bytes, if this proxy holds that very version.
absl::StatusOr<std::optional<std::string>> HeldValue(const Database& database,
                                                     const FetchItem& item);

// Adds the outcome of a relay's own fetch to its reply.
void AddRelayedValue(const FetchResult& result, v1::FetchReply& reply);

// Not thread-safe.
class FetchCall {
 public:
  // What a peer's answer means for asking it again.
  enum class Outcome : uint8_t {
    kLacking,  // It will never have the values that are still missing.
    kFailed,   // The call failed, perhaps only this once.
    kBehind,   // It has not reached the index of a value yet.
  };

  FetchCall(uint64_t database_id, std::vector<FetchItem> items, FetchContext context);

  // Asks for what is still missing, and returns the positions of those items.
  std::vector<size_t> FillRequest(bool to_relay, v1::FetchRequest& request) const;
  // Takes the values that the reply has. An error if the peer sent a wrong one.
  absl::StatusOr<Outcome> Take(const std::vector<size_t>& asked, v1::FetchReply& reply,
                               const std::string& peer, bool relay);
  void NoteFailure(const absl::Status& why);

  size_t missing() const { return missing_; }
  Index newest_index() const { return newest_index_; }
  uint64_t bytes() const { return bytes_; }
  // One for each item, with the most telling error for those that are missing.
  std::vector<FetchResult> TakeResults();

 private:
  const uint64_t database_id_;
  const std::vector<FetchItem> items_;
  const FetchContext context_;
  std::vector<FetchResult> results_;
  size_t missing_;
  Index newest_index_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace qs::internal
