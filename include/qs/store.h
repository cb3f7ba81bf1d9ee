// The root: the one node that accepts writes.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "qs/archive.h"
#include "qs/batch.h"
#include "qs/node.h"

namespace qs {

// The root compresses a value once, and only the reader that hands it to a caller decodes it.
// Smaller values are compressed together, by disk block and by message.
struct CompressionOptions {
  int level = 3;            // Of zstd, from 1 to 19.
  size_t min_bytes = 4096;  // Above kMaxValueBytes, no value is compressed.
};

struct StoreOptions {
  std::string dir = {};
  RetentionOptions retention = {};
  CompressionOptions compression = {};
  NodeOptions node = {};
  ArchiveOptions archive = {};
};

// A complete database that needs no network. Give it to a Server to feed replicas and proxies.
class Store final : public Node, public Writer {
 public:
  // Creates the database if `dir` is missing or empty. Returns FailedPrecondition, naming the
  // cause, for a directory that is in use, of another role, of a newer format or not qs's.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const StoreOptions& options);

  absl::StatusOr<Index> Write(const Batch& batch) override;
  absl::StatusOr<Index> Revert(Index first, Index last) override;

 private:
  friend struct internal::NodeAccess;
  explicit Store(std::shared_ptr<internal::Core> core) : Node(std::move(core)) {}
};

}  // namespace qs
