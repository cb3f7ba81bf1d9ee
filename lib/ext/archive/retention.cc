#include "lib/ext/archive/retention.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/strip.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// The pin of a reader that was killed lapses after this.
constexpr absl::Duration kPinTtl = absl::Minutes(5);
constexpr absl::Duration kPinCheckPeriod = absl::Seconds(1);
// A reader with a cache must not be held up for long by a bucket that hangs.
constexpr absl::Duration kFirstPinWait = absl::Seconds(2);

using Times = std::map<std::string, absl::Time>;

// The newest snapshot written by `cutoff`. The listing alone will not do, since it also shows
// snapshots that a killed publisher never added to CURRENT.
absl::StatusOr<std::optional<ObjectId>> FindFloor(Bucket& bucket, Manifest page,
                                                  const Times& written, absl::Time cutoff,
                                                  const RetryPolicy& retry) {
  while (true) {
    const auto found = written.find(page.snapshot.Name());
    if (found != written.end() && found->second <= cutoff) return page.snapshot;
    if (!page.previous || !written.contains(page.previous->Name())) return std::nullopt;
    const absl::StatusOr<std::string> contents = ReadObject(bucket, *page.previous, retry);
    // The walk ends at a lost page. Older objects expire once a newer snapshot is old enough.
    if (IsLost(contents.status())) return std::nullopt;
    QS_RETURN_IF_ERROR(contents.status());
    QS_ASSIGN_OR_RETURN(page, Manifest::Decode(*contents));
  }
}

// Also accepts the temporary file that a killed publisher has left in a directory.
std::optional<ObjectId> IdOf(const std::string& name) {
  return ObjectId::Parse(std::string(absl::StripSuffix(name, ".tmp")));
}

absl::StatusOr<Index> LowestPin(Bucket& bucket, absl::Time now, const RetryPolicy& retry) {
  QS_ASSIGN_OR_RETURN(const std::vector<Bucket::Listed> pins, bucket.List({"pin-"}, retry));
  Index lowest = UINT64_MAX;
  for (const auto& [name, modified, size] : pins) {
    const std::optional<ObjectId> id = IdOf(name);
    if (id && now - modified < kPinTtl) lowest = std::min(lowest, id->index);
  }
  return lowest;
}

}  // namespace

absl::StatusOr<uint64_t> ExpireObjects(Bucket& bucket, absl::Duration retention,
                                       const RetryPolicy& retry, const Runtime& runtime) {
  const absl::StatusOr<Bucket::Object> current = bucket.Get(kCurrent, std::nullopt, retry);
  absl::StatusOr<Manifest> manifest =
      current.ok() ? Manifest::Unseal(current->bytes) : current.status();
  if (IsLost(manifest.status())) return 0;  // Publishing reports and repairs that.
  QS_RETURN_IF_ERROR(manifest.status());
  QS_ASSIGN_OR_RETURN(const std::vector<Bucket::Listed> listed, bucket.List({}, retry));
  Times written;
  for (const auto& [name, modified, size] : listed) written[name] = modified;
  const absl::Time now = written[kCurrent];
  QS_ASSIGN_OR_RETURN(const std::optional<ObjectId> floor,
                      FindFloor(bucket, *std::move(manifest), written, now - retention, retry));

  std::vector<std::pair<Index, std::string>> expired;
  for (const auto& [name, modified, size] : listed) {
    const std::optional<ObjectId> id = IdOf(name);
    if (!id) continue;
    if (id->kind != ObjectKind::kPin) {
      if (floor && id->position() < floor->position()) expired.emplace_back(id->index, name);
    } else if (now - modified >= kPinTtl) {
      QS_RETURN_IF_ERROR(bucket.Delete(name, retry));
    }
  }

  // Oldest first, so that whatever index is left can still be restored.
  std::ranges::sort(expired);
  uint64_t deleted = 0;
  Index pinned = 0;
  absl::Duration check_at = runtime.Uptime();
  for (const auto& [index, name] : expired) {
    // Deleting can take minutes, and a new reader may write a pin meanwhile.
    if (runtime.Uptime() >= check_at) {
      QS_ASSIGN_OR_RETURN(pinned, LowestPin(bucket, now, retry));
      check_at = runtime.Uptime() + kPinCheckPeriod;
    }
    if (index >= pinned) break;
    QS_RETURN_IF_ERROR(bucket.Delete(name, retry));
    ++deleted;
  }
  return deleted;
}

Pin::Pin(std::shared_ptr<Bucket> bucket, Index index)
    : bucket_(std::move(bucket)),
      name_(ObjectId{ObjectKind::kPin, 0, index, Runtime::System().RandomId(), 0}.Name()),
      renewal_(Runtime::System(), kPinTtl / 5, [this] {
        written_ |= bucket_->Put(name_, "", std::nullopt, {cancellation_}).ok();
        tried_.Cancel();
      }) {
  renewal_.Request();
  tried_.SleepUntil(Deadline::After(kFirstPinWait));
}

Pin::~Pin() {
  // Gives a write in progress a moment to finish. One that was cut off might still arrive, and
  // would then pin objects until it lapsed.
  cancellation_.At(Deadline::After(absl::Seconds(1)));
  renewal_.Stop();
  if (written_) bucket_->Delete(name_, {cancellation_}).IgnoreError();
}

}  // namespace qs::internal
