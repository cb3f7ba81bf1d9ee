// The replies of the commands that change nothing, whether the data comes from memory or not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/node.h"
#include "resp/command_table.h"
#include "resp/reply.h"

namespace qs::program {

// The version of Redis whose replies these are. Clients choose their commands by it.
inline constexpr std::string_view kRedisVersion = "7.0.0";

struct ScanRequest {
  uint64_t cursor = 0;
  std::string_view pattern = "*";
  uint64_t count = 10;  // Of keys to look at, whether they match or not.
};

struct ScanPage {
  uint64_t cursor = 0;
  std::vector<std::string> keys;
};

// One database at one index.
class Source {
 public:
  // `node` is null if the connection has no database that it may read.
  Source(Node* node, size_t max_reply_bytes) : node(node), max_reply_bytes(max_reply_bytes) {}
  virtual ~Source() = default;

  // The view lasts until the next call.
  virtual absl::StatusOr<std::optional<std::string_view>> Value(std::string_view key) = 0;
  virtual absl::StatusOr<bool> Exists(std::string_view key) = 0;
  // As Reader::GetExpiry.
  virtual absl::StatusOr<std::optional<absl::Time>> Expiry(std::string_view key) = 0;
  virtual absl::StatusOr<uint64_t> CountKeys() = 0;
  virtual absl::StatusOr<ScanPage> Scan(const ScanRequest& request) = 0;

  // Fails if nothing more may be added to `reply`.
  absl::Status CheckRoom(const Reply& reply) const;

  Node* const node;
  const size_t max_reply_bytes;
};

// `command` must be a query. After an error, `reply` may hold a part of the answer.
absl::Status AnswerQuery(const Command& command, Source& source, Reply& reply);

// Replaces what `reply` holds.
void ReplaceWithError(const absl::Status& status, Reply& reply);

}  // namespace qs::program
