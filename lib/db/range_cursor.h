// Walks the records of a key range at one index, in either direction.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "lib/db/pinned_view.h"
#include "lib/storage/iterator_pool.h"
#include "lib/util/status.h"
#include "qs/scan.h"

namespace qs::internal {

// It remembers its place as a key, so it can go on after the pool has taken its iterator away. Not
// thread-safe.
class RangeCursor {
 public:
  // `view` must outlive the cursor. The limit in `options` is the caller's to enforce.
  RangeCursor(PinnedView& view, const ScanOptions& options);

  enum class Taken : uint8_t { kNo, kAndStop, kAndGoOn };

  // Offers one record after another to `take(key, record)`, and moves past those that it has Taken.
  // At the end of the range it only sets at_end(). Do not call it again after an error.
  template <typename Take>
  absl::Status Walk(const Take& take);
  bool at_end() const { return at_end_; }

  // As Scanner::Seek.
  void Seek(std::string_view key);
  // Lets go of the iterator, for a caller that expects to pause.
  void Pause();

 private:
  // Where the iterator is in relation to the next record.
  enum class Place : uint8_t { kElsewhere, kJustBefore, kOnIt };

  // A larger record has a block to itself, which an idle iterator would keep in memory.
  static constexpr size_t kLargeRecordBytes = size_t{128} << 10;

  absl::Status BorrowIterator();
  void MoveToNextRecord(Engine::Iterator& it);

  PinnedView& view_;
  const bool reverse_;
  const bool bulk_;
  const std::string begin_;  // The range is [begin_, end_), with the prefix applied.
  const std::string end_;    // Empty for no bound.

  std::string from_;  // The walk goes on from here. Empty in reverse means from the last key.
  bool from_excluded_ = false;
  bool at_end_ = false;
  bool saw_large_record_ = false;
  Place place_ = Place::kElsewhere;
  IteratorPool::Lease lease_;
};

template <typename Take>
absl::Status RangeCursor::Walk(const Take& take) {
  if (!view_.Touch()) QS_RETURN_IF_ERROR(view_.Use().status());
  absl::Status status;
  const auto walk = [&](Engine::Iterator& it) {
    std::string_view key;
    std::string_view encoded;
    Taken taken = Taken::kAndGoOn;
    while (taken == Taken::kAndGoOn) {
      MoveToNextRecord(it);
      if (!it.Read(key, encoded)) {
        status = it.status();
        at_end_ = status.ok();
        return;
      }
      saw_large_record_ |= encoded.size() > kLargeRecordBytes;
      const absl::StatusOr<Record> record = Record::Decode(encoded);
      if (!record.ok()) {
        status = record.status();
        return;
      }
      taken = take(key, *record);
      if (taken != Taken::kNo) place_ = Place::kJustBefore;
    }
    from_.assign(key);
    from_excluded_ = taken != Taken::kNo;
  };
  while (!lease_.With(walk)) QS_RETURN_IF_ERROR(BorrowIterator());
  if (!status.ok()) lease_.Discard();
  return status;
}

}  // namespace qs::internal
