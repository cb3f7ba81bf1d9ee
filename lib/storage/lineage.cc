#include "lib/storage/lineage.h"

#include <algorithm>

#include "lib/storage/generation_step.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"

namespace qs::internal {

absl::StatusOr<Lineage> Lineage::Decode(std::string_view encoded) {
  ByteReader reader(encoded);
  Lineage lineage;
  lineage.database = reader.Fixed<uint64_t>();
  bool ordered = true;
  for (Epoch previous{0, 1, 1}; !reader.empty(); previous = lineage.epochs.back()) {
    const Epoch epoch{reader.Fixed<uint64_t>(), reader.Varint(), reader.Varint()};
    ordered &= epoch.first >= previous.first && epoch.generation >= previous.generation;
    lineage.epochs.push_back(epoch);
  }
  if (!reader.ok() || !ordered) return absl::DataLossError("damaged list of epochs");
  return lineage;
}

std::string Lineage::Encode() const {
  std::string out;
  PutFixed(out, database);
  for (const Epoch& epoch : epochs) {
    PutFixed(out, epoch.id);
    PutVarint(out, epoch.first);
    PutVarint(out, epoch.generation);
  }
  return out;
}

uint64_t Lineage::generation() const {
  if (database == 0) return 0;
  return epochs.empty() ? 1 : epochs.back().generation;
}

uint64_t Lineage::generation_id() const {
  if (generation() <= 1) return database;
  return std::partition_point(
             epochs.begin(), epochs.end(),
             [this](const Epoch& epoch) { return epoch.generation < generation(); })
      ->id;
}

uint64_t Lineage::EpochAt(Index index) const {
  const auto after = std::partition_point(
      epochs.begin(), epochs.end(), [index](const Epoch& epoch) { return epoch.first <= index; });
  return after == epochs.begin() ? database : std::prev(after)->id;
}

Lineage Lineage::Branch(Index index, uint64_t generation) const {
  Lineage branch = *this;
  // An epoch that starts at index + 1 is empty, but may be the one that names its generation.
  std::erase_if(branch.epochs, [index](const Epoch& epoch) { return epoch.first > index + 1; });
  branch.epochs.push_back({Runtime::System().RandomId(), index + 1, generation});
  return branch;
}

Index Lineage::CommonIndex(const Lineage& other, Index limit) const {
  // Histories can part only where an epoch of one of them starts.
  for (const Lineage* side : {this, &other}) {
    for (const Epoch& epoch : side->epochs) {
      if (epoch.first <= limit && EpochAt(epoch.first) != other.EpochAt(epoch.first)) {
        limit = epoch.first - 1;
      }
    }
  }
  return limit;
}

std::string DescribeClash(uint64_t generation) {
  return fmt::format(
      "forked history: two promotes both made generation {}, as two restores of one source do; "
      "promote the right root again, with a min-generation of {}",
      generation, generation + 1);
}

bool Lineage::Contains(const Cursor& cursor) const {
  if (cursor.epoch != 0) return EpochAt(cursor.index) == cursor.epoch;
  bool known = cursor.generation == 1;
  for (const Epoch& epoch : epochs) {
    known |= epoch.generation == cursor.generation;
    if (epoch.generation > cursor.generation) return known && cursor.index < epoch.first;
  }
  return known;
}

absl::StatusOr<SyncAction> CompareHistories(const LogPosition& follower, const LogPosition& parent,
                                            bool parent_is_root) {
  const Lineage& ours = follower.lineage;
  const Lineage& theirs = parent.lineage;
  const auto refuse = [](const std::string& reason) {
    return absl::FailedPreconditionError(reason + "; keeping the data held here");
  };
  if (theirs.database == 0) return refuse("the upstream names no database");
  if (ours.database == 0) return SyncAction::kResync;
  if (theirs.database != ours.database) {
    return refuse(fmt::format("the upstream {} another database ({:016x}, not {:016x})",
                              parent.index == 0 ? "is empty and belongs to" : "holds",
                              theirs.database, ours.database));
  }
  if (theirs.generation() < ours.generation()) {
    return refuse(fmt::format("the upstream is of generation {}, which generation {} has replaced",
                              theirs.generation(), ours.generation()));
  }
  if (theirs.generation() > ours.generation()) {
    // A root that was deposed by the largest allowed step can only be promoted beyond that step.
    // Its followers must still accept it, so they allow a little more.
    constexpr uint64_t kRoomToRecover = 1024;
    const absl::Status step =
        CheckGenerationStep(ours.generation(), theirs.generation(), kRoomToRecover);
    if (!step.ok()) return refuse("the upstream's " + Message(step));
    const bool diverged = theirs.EpochAt(follower.index) != ours.EpochAt(follower.index);
    return diverged ? SyncAction::kResync : SyncAction::kFollow;
  }
  if (theirs.generation_id() != ours.generation_id()) {
    return refuse(DescribeClash(ours.generation()));
  }
  const Index common = std::min(follower.index, parent.index);
  if (theirs.EpochAt(common) != ours.EpochAt(common)) {
    return refuse(fmt::format(
        "forked history: the upstream has other writes at index {}, as after a root's directory "
        "was put back; promote that root to have it followed",
        common));
  }
  if (parent_is_root && parent.index < follower.index) {
    return refuse(fmt::format(
        "forked history: the root is at index {}, behind this node's {}, as after its directory "
        "was put back; promote it to have it followed",
        parent.index, follower.index));
  }
  return SyncAction::kFollow;
}

}  // namespace qs::internal
