#include "lib/rpc/attach/attached_database.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "lib/db/shared_state.h"
#include "lib/db/shared_view.h"
#include "lib/util/status.h"

namespace qs::internal::attach {

absl::StatusOr<std::unique_ptr<AttachedDatabase>> AttachedDatabase::Open(
    std::shared_ptr<Core> core) {
  if (core->closed()) return ClosedError();
  if (core->cache().shared_state() == nullptr) {
    return absl::FailedPreconditionError("the node was not opened with NodeOptions::attachable");
  }
  QS_ASSIGN_OR_RETURN(Descriptor file, NewMemoryFile("qs-read-samples", sizeof(ReadSamples)));
  QS_RETURN_IF_ERROR(SealMemoryFile(file, /*against_writes=*/false));
  void* const samples =
      mmap(nullptr, sizeof(ReadSamples), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (samples == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    return absl::ResourceExhaustedError("cannot map memory for attached readers: " + LastError());
  }
  return std::unique_ptr<AttachedDatabase>(
      new AttachedDatabase(std::move(core), std::move(file), static_cast<ReadSamples*>(samples)));
}

AttachedDatabase::AttachedDatabase(std::shared_ptr<Core> core, Descriptor samples_file,
                                   ReadSamples* samples)
    : core_(std::move(core)),
      owner_(Runtime::System().RandomId()),
      samples_file_(std::move(samples_file)),
      samples_(samples) {}

AttachedDatabase::~AttachedDatabase() { munmap(samples_, sizeof(ReadSamples)); }

Greeting AttachedDatabase::greeting() const {
  return {owner_, kSharedLayout, absl::ToInt64Microseconds(core_->runtime().Uptime()),
          absl::ToInt64Microseconds(core_->options().max_age)};
}

void AttachedDatabase::Describe(Reply& reply) const {
  SharedState& state = *core_->cache().shared_state();
  // The disk shows a commit a moment before the node announces it.
  if (const absl::StatusOr<ReadPoint> point = CurrentPoint(*core_); point.ok()) {
    state.NoteShown(point->index, point->era);
  }
  reply.fresh_at = state.header().fresh_at;
  const HistoryPosition position = state.header().position();
  reply.database = position.database;
  reply.generation = position.generation;
  reply.node_index = position.index;
  reply.ready = position.ready;
}

void AttachedDatabase::Refresh() const {
  if (core_->closed()) return;
  core_->cache().shared_state()->Refresh([this] { return core_->freshness().fresh_at(); });
}

void AttachedDatabase::TakeSamples() const {
  constexpr size_t kLookAhead = 8;
  std::vector<uint64_t> hashes;
  for (std::atomic<uint64_t>& slot : samples_->hashes) {
    if (const uint64_t hash = slot.load(std::memory_order_relaxed); hash != 0) {
      hashes.push_back(hash);
      slot.store(0, std::memory_order_relaxed);
    }
  }
  if (core_->closed()) return;
  const HotReader& values = core_->cache().values();
  ValueSource* const source = core_->value_source();
  for (size_t i = 0; i < hashes.size(); ++i) {
    const uint64_t ahead = hashes[std::min(i + kLookAhead, hashes.size() - 1)];
    values.PrefetchBucket(ahead);
    values.NoteRead(hashes[i]);
    if (source == nullptr) continue;
    source->Prefetch(ahead);
    source->NoteRead(hashes[i]);
  }
}

}  // namespace qs::internal::attach
