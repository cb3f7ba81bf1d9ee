// One database, as an AttachServer offers it.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/attach/protocol.h"
#include "lib/db/core.h"
#include "lib/memory/shared_memory.h"
#include "lib/util/descriptor.h"

namespace qs::internal::attach {

// Thread-safe.
class AttachedDatabase {
 public:
  static absl::StatusOr<std::unique_ptr<AttachedDatabase>> Open(std::shared_ptr<Core> core);
  AttachedDatabase(const AttachedDatabase&) = delete;
  ~AttachedDatabase();

  Core& core() const { return *core_; }
  SharedMemory& memory() const { return *core_->cache().table().shared_memory(); }
  const Descriptor& samples_file() const { return samples_file_; }

  Greeting greeting() const;
  // Sets the part of a reply that says where the node stands. Call it after the read.
  void Describe(Reply& reply) const;

  // Publishes the node's freshness.
  void Refresh() const;
  // Counts the reads that have been sampled since the last call, for eviction.
  void TakeSamples() const;

 private:
  AttachedDatabase(std::shared_ptr<Core> core, Descriptor samples_file, ReadSamples* samples);

  const std::shared_ptr<Core> core_;
  const uint64_t owner_;
  const Descriptor samples_file_;
  ReadSamples* const samples_;
};

}  // namespace qs::internal::attach
