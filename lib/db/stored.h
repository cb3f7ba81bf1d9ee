// Scans, snapshots and watches with their values as stored, which may be compressed. A server
// passes them on as they are, and only the process that wants the values decodes them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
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
  int64_t expires_micros = 0;  // Since 1970, or 0 for never. Only scans set it.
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

// What a Scanner reads from. Not thread-safe.
class ItemSource {
 public:
  // The most items in a page.
  static constexpr size_t kPageItems = 256;

  virtual ~ItemSource() = default;

  // The next items, still encoded. Empty after the last.
  virtual absl::StatusOr<std::vector<StoredItem>> NextPage(Deadline deadline) = 0;
  // A shortcut past pages: sets `item` to the next one, decoded, if that takes no network. If it
  // returns false, call NextPage, which also reports the end and any error. It sets
  // `expires_micros` as in a StoredItem.
  virtual bool TryNext(Item& /*item*/, int64_t& /*expires_micros*/) { return false; }
  // Whether NextPage is known to have nothing more.
  virtual bool finished() const = 0;
  // As Scanner::Seek. The caller drops `unread` items of the last page, so those no longer count
  // against the limit.
  virtual absl::Status Seek(std::string_view key, size_t unread) = 0;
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
  virtual void Cancel() {}
  virtual void OnReady(std::function<void()> /*ready*/) {}  // NOLINT(*-value-param)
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

// Turns stored answers into those of the public API. Calls `count` for each value it decompresses,
// and `scan_failed` with each new error of its scanners.
class Decoder {
 public:
  explicit Decoder(std::function<void()> count = nullptr,
                   std::function<void(const absl::Status&)> scan_failed = nullptr)
      : count_(std::move(count)), scan_failed_(std::move(scan_failed)) {}

  Result operator()(StoredResult stored) const;
  absl::StatusOr<Entries> operator()(absl::StatusOr<StoredItems> stored) const;

  // `timeout` bounds each page.
  absl::StatusOr<std::unique_ptr<Scanner>> Wrap(absl::StatusOr<std::unique_ptr<ItemSource>> source,
                                                absl::Duration timeout) const;
  absl::StatusOr<std::unique_ptr<Snapshot>> Wrap(
      absl::StatusOr<std::unique_ptr<SnapshotSource>> source) const;
  std::unique_ptr<Watcher> Wrap(std::unique_ptr<EventSource> source) const;

  // Returns `status`.
  absl::Status NoteScanStatus(absl::Status status) const {
    if (!status.ok() && scan_failed_) scan_failed_(status);
    return status;
  }

 private:
  std::function<void()> count_;
  std::function<void(const absl::Status&)> scan_failed_;
};

}  // namespace qs::internal
