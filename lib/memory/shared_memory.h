// Memory that a node writes and that other processes can only read.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/memory/atomic_words.h"
#include "lib/memory/shared_header.h"
#include "lib/util/descriptor.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// An unnamed file in memory. It never changes size, so no access to a mapping of it can fault.
absl::StatusOr<Descriptor> NewMemoryFile(const char* name, size_t bytes);
// Keeps the file's size as it is and, if `against_writes`, allows no writing but through the
// mappings that exist. No holder of the file can undo that.
absl::Status SealMemoryFile(const Descriptor& file, bool against_writes);

// A sealed file with a SharedHeader, a hot table and room for key filters. Pages are taken when
// they are first touched. The seal also forbids giving them back, so its users recycle them.
// Thread-safe.
class SharedMemory {
 public:
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Create(size_t table_bytes);
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory();

  // Closed after Withdraw, or if the process has no descriptor to spare.
  Descriptor DuplicateFile();
  SharedHeader& header() const { return *reinterpret_cast<SharedHeader*>(start_); }
  // Some bytes that no other process sees, at the same distance from the header in every instance.
  void* private_bytes() const { return start_ - kLineBytes; }

  // The words are never handed out again.
  absl::StatusOr<AtomicWords> Allocate(size_t count);

  // From now on this process sees zeros here, and others keep what they see. The only writes in
  // progress may be ones whose loss at any point is harmless, as if the process had died.
  void Withdraw();

 private:
  SharedMemory(char* start, size_t bytes) : start_(start), bytes_(bytes) {}

  char* const start_;
  const size_t bytes_;
  Mutex mu_;
  Descriptor file_ ABSL_GUARDED_BY(mu_);
  size_t allocated_ ABSL_GUARDED_BY(mu_) = sizeof(SharedHeader);
};

}  // namespace qs::internal
