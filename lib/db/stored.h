// Scans and watches in their encoded form, which a server passes on and the last hop decodes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/deadline.h"
#include "qs/scan.h"
#include "qs/types.h"
#include "qs/watch.h"

namespace qs::internal {

struct StoredItem {
  std::string key;
  std::optional<StoredEntry> entry;
};

struct StoredItems {
  std::vector<StoredItem> items;
  Index index = 0;
};

// Refuses an answer before it outgrows kMaxAnswerBytes.
class AnswerSize {
 public:
  absl::Status Add(const std::optional<StoredEntry>& entry) {
    return Add(entry ? entry->length : 0);
  }
  absl::Status Add(uint64_t value_bytes) {
    bytes_ += value_bytes;
    if (bytes_ <= kMaxAnswerBytes) return absl::OkStatus();
    return absl::ResourceExhaustedError("the answer would exceed 1 GiB; ask for less at a time");
  }

 private:
  uint64_t bytes_ = 0;
};

class ItemSource {
 public:
  virtual ~ItemSource() = default;
  // Empty after the last item.
  virtual absl::StatusOr<std::vector<StoredItem>> NextPage(Deadline deadline) = 0;
  virtual Index index() const = 0;
};

struct StoredEvent {
  WatchEvent::Kind kind = WatchEvent::Kind::kBatch;
  std::vector<StoredItem> changes = {};
  Cursor cursor = {};
};

// The contract of Watcher.
class EventSource {
 public:
  virtual ~EventSource() = default;
  virtual absl::StatusOr<StoredEvent> Next(Deadline deadline) = 0;
  virtual std::optional<Cursor> cursor() const = 0;
};

// The contract of Snapshot.
class SnapshotSource {
 public:
  virtual ~SnapshotSource() = default;
  virtual Index index() const = 0;
  virtual absl::StatusOr<StoredItems> MultiGet(const std::vector<std::string>& keys,
                                               const ReadOptions& options) = 0;
  virtual absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options) = 0;
};

// Decodes at the last hop, and counts it if the reader keeps a count.
class Decoder {
 public:
  explicit Decoder(std::function<void()> count = nullptr) : count_(std::move(count)) {}

  Result operator()(StoredResult stored) const;
  absl::StatusOr<Entries> operator()(absl::StatusOr<StoredItems> stored) const;

  // `timeout` bounds each page.
  absl::StatusOr<std::unique_ptr<Scanner>> Wrap(absl::StatusOr<std::unique_ptr<ItemSource>> source,
                                                absl::Duration timeout) const;
  absl::StatusOr<std::unique_ptr<Snapshot>> Wrap(
      absl::StatusOr<std::unique_ptr<SnapshotSource>> source) const;
  std::unique_ptr<Watcher> Wrap(std::unique_ptr<EventSource> source) const;

 private:
  std::function<void()> count_;
};

}  // namespace qs::internal
