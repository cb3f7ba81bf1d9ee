// Keeps the header that attached readers see in step with the node.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "lib/memory/hot_table.h"
#include "lib/memory/shared_header.h"
#include "lib/util/mutex.h"
#include "qs/types.h"

namespace qs::internal {

// Thread-safe. Its lock is taken inside the commit lock, and before a shard's.
class SharedState {
 public:
  // The table must be shared, and outlive this.
  explicit SharedState(const HotTable& table);

  const SharedHeader& header() const { return header_; }

  // ReadCache calls these around each change of the data, and as it begins or ceases to answer.
  void BeginChange();
  void EndChange();
  void Serve(bool serve);
  // The data is about to be replaced, so the age that was known says nothing of it.
  void ForgetFreshness();

  // Publishes the node's position, at which it has so many `keys`, and wakes those who wait.
  void Announce(const HistoryPosition& position, uint64_t keys);
  // Call it before an answer from `index`, which is durable, can reach a reader.
  void NoteShown(Index index, uint64_t era);
  // Publishes the result of `fresh_at`, and whether the table has every key.
  void Refresh(absl::FunctionRef<absl::Duration()> fresh_at);

 private:
  void MarkIfComplete() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const HotTable& table_;
  SharedHeader& header_;
  Mutex mu_;
  uint64_t keys_ ABSL_GUARDED_BY(mu_) = 0;
  bool changing_ ABSL_GUARDED_BY(mu_) = false;
  bool serving_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
