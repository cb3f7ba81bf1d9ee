#include "lib/ext/archive/audit.h"

#include <algorithm>
#include <utility>

#include "lib/util/status.h"

namespace qs::internal {

absl::StatusOr<std::optional<Damage>> Auditor::Check(const Manifest& manifest,
                                                     const RetryPolicy& retry) {
  unreadable_.reset();
  const absl::Status status = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(const std::vector<ObjectId> needed, Needed(manifest, retry));
    QS_RETURN_IF_ERROR(CompareWithListings(needed, retry));
    return Scrub(needed, retry);
  }();
  if (unreadable_) return Damage{status, manifest.snapshot, *unreadable_};
  QS_RETURN_IF_ERROR(status);
  return std::nullopt;
}

absl::StatusOr<std::vector<ObjectId>> Auditor::Needed(const Manifest& manifest,
                                                      const RetryPolicy& retry) {
  if (snapshot_nonce_ != manifest.snapshot.nonce) {
    QS_ASSIGN_OR_RETURN(const std::string contents, Read(manifest.snapshot, retry));
    QS_ASSIGN_OR_RETURN(SnapshotIndex snapshot, SnapshotIndex::Decode(contents));
    snapshot_nonce_ = manifest.snapshot.nonce;
    parts_ = std::move(snapshot.parts);
    pages_.clear();
    modified_.clear();
  }
  std::vector<ObjectId> needed = {manifest.snapshot};
  for (const auto& [keys, values] : parts_) needed.insert(needed.end(), {keys, values});
  const auto read_page = [&](const ObjectId& id) -> absl::StatusOr<Manifest> {
    needed.push_back(id);
    if (const auto known = pages_.find(id.nonce); known != pages_.end()) return known->second;
    QS_ASSIGN_OR_RETURN(const std::string contents, Read(id, retry));
    QS_ASSIGN_OR_RETURN(Manifest page, Manifest::Decode(contents));
    page.lineage = {};  // It may be long, and is not used here.
    return pages_[id.nonce] = std::move(page);
  };
  QS_ASSIGN_OR_RETURN(const std::deque<ObjectId> log,
                      FindLog(manifest, manifest.snapshot.index, read_page));
  needed.insert(needed.end(), log.begin(), log.end());
  return needed;
}

absl::Status Auditor::CompareWithListings(const std::vector<ObjectId>& needed,
                                          const RetryPolicy& retry) {
  // Lists each series only from its first needed object, since the bucket may retain many older
  // ones.
  std::map<std::string, std::string> starts;
  for (const ObjectId& id : needed) {
    const std::string name = id.Name();
    std::string start = name.substr(0, name.rfind('-'));
    std::string& lowest = starts[id.SeriesPrefix()];
    if (lowest.empty() || start < lowest) lowest = std::move(start);
  }
  std::map<std::string, Bucket::Listed> listed;
  for (const auto& [prefix, start] : starts) {
    QS_ASSIGN_OR_RETURN(const auto series, bucket_.List({prefix, start}, retry));
    for (const Bucket::Listed& object : series) listed[object.name] = object;
  }
  for (const ObjectId& id : needed) {
    const auto found = listed.find(id.Name());
    const bool plausible = found != listed.end() && found->second.size == id.size;
    const absl::Time modified = plausible ? found->second.modified : absl::InfinitePast();
    absl::Time& known = modified_.try_emplace(id.nonce, modified).first->second;
    // Only a read decides, since some servers' listings lag behind their writes.
    if (!plausible || known != modified) QS_RETURN_IF_ERROR(Read(id, retry).status());
    known = modified;
  }
  return absl::OkStatus();
}

absl::Status Auditor::Scrub(const std::vector<ObjectId>& needed, const RetryPolicy& retry) {
  constexpr size_t kMaxObjects = 4;
  constexpr int64_t kBytesPerCheck = int64_t{1} << 20;
  // A token bucket: a large object overdraws it, and the next checks then read nothing.
  scrub_credit_bytes_ = std::min(scrub_credit_bytes_ + kBytesPerCheck, kBytesPerCheck);
  for (size_t i = 0; i < std::min(kMaxObjects, needed.size()) && scrub_credit_bytes_ > 0; ++i) {
    const ObjectId& id = needed[next_scrubbed_++ % needed.size()];
    scrub_credit_bytes_ -= static_cast<int64_t>(id.size);
    QS_RETURN_IF_ERROR(Read(id, retry).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Auditor::Read(const ObjectId& id, const RetryPolicy& retry) {
  absl::StatusOr<std::string> contents = ReadObject(bucket_, id, retry);
  if (IsLost(contents.status())) unreadable_ = id;
  return contents;
}

}  // namespace qs::internal
