#include "lib/storage/database.h"

#include <algorithm>
#include <utility>

#include "lib/util/check.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constinit std::atomic<uint64_t> databases_opened = 0;

}  // namespace

absl::StatusOr<View> View::Of(std::shared_ptr<Database> database) {
  View view{std::move(database), nullptr, {}};
  view.snapshot = view.database->engine().NewSnapshot();
  QS_ASSIGN_OR_RETURN(const std::optional<Head> head,
                      view.database->ReadMeta<Head>(Head::kKey, view.snapshot));
  if (!head) return absl::DataLossError("the database has lost its head record");
  view.head = *head;
  return view;
}

absl::StatusOr<uint32_t> View::SnapshotFormat() const {
  // A proxy has no expiry index to ask.
  if (database->format() == kFirstFormat || database->layout().separated()) {
    return database->format();
  }
  Engine::Iterator it =
      database->engine().NewIterator(Column::kMeta, snapshot, /*bulk=*/false, Expiry::kEnd);
  it.Seek(Expiry::kBegin);
  QS_RETURN_IF_ERROR(it.status());
  return it.valid() ? kNewestFormat : kFirstFormat;
}

Database::Database(std::shared_ptr<Directory> directory, uint64_t number, const Layout& layout)
    : directory_(std::move(directory)),
      number_(number),
      layout_(layout),
      serial_(++databases_opened),
      format_(directory_->marker().format) {}

Database::~Database() {
  engine_.reset();
  if (remove_when_closed_) directory_->RemoveData(number_);
}

std::string Database::HintPath(std::string_view name) const {
  return fmt::format("{}/{}.hint", directory_->DataPath(number_), name);
}

absl::Status Database::RaiseFormat(uint32_t format) {
  if (format <= format_) return absl::OkStatus();
  if (!remove_when_closed_) {
    Marker marker = directory_->marker();
    marker.format = format;
    QS_RETURN_IF_ERROR(directory_->Commit(marker));
  }
  format_ = format;
  return absl::OkStatus();
}

void Database::NoteNewExpiry(int64_t unix_micros) {
  int64_t earliest = new_expiry_;
  while (unix_micros < earliest && !new_expiry_.compare_exchange_weak(earliest, unix_micros)) {
  }
}

Head Database::head() const {
  MutexLock lock(mu_);
  return head_;
}

std::shared_ptr<const Lineage> Database::lineage() const {
  MutexLock lock(mu_);
  return lineage_;
}

ReachedPosition Database::reached_position() const {
  if (stands_in_for_) return stands_in_for_->reached_position;
  MutexLock lock(mu_);
  return {lineage_->database, lineage_->generation(), head_.index, lineage_->EpochAt(head_.index)};
}

// A failure here stops later writes, but does not fail this one, which is already durable.
void Database::RecordReachedPosition() {
  SyncRecord* const record = engine_->sync_record();
  if (record != nullptr)
    engine_->health().StopWrites(record->SetReachedPosition(reached_position()));
}

absl::Status Database::Write(Engine::WriteSet& writes, const Head& head) {
  QS_DCHECK(head.index >= index());
  writes.Put(Column::kMeta, Head::kKey, head.Encode());
  QS_RETURN_IF_ERROR(engine_->Write(writes, /*sync=*/true));
  CountUnflushed(writes);
  {
    MutexLock lock(mu_);
    head_ = head;
  }
  RecordReachedPosition();
  index_.store(head.index, std::memory_order_release);
  return absl::OkStatus();
}

absl::Status Database::WriteUnsynced(const Engine::WriteSet& writes) {
  QS_RETURN_IF_ERROR(engine_->Write(writes, /*sync=*/false));
  CountUnflushed(writes);
  return absl::OkStatus();
}

// Call it after the write. Otherwise a Flush in between would subtract bytes that it did not flush.
void Database::CountUnflushed(const Engine::WriteSet& writes) {
  unflushed_bytes_ += writes.size_bytes();
  unflushed_value_bytes_ += writes.value_bytes();
}

absl::Status Database::PutMeta(std::string_view key, std::string_view value) {
  Engine::WriteSet writes(*engine_);
  writes.Put(Column::kMeta, key, value);
  return engine_->Write(writes, /*sync=*/true);
}

absl::Status Database::SetLineage(Lineage lineage) {
  QS_RETURN_IF_ERROR(PutMeta(kLineageKey, lineage.Encode()));
  {
    MutexLock lock(mu_);
    lineage_ = std::make_shared<Lineage>(std::move(lineage));
  }
  RecordReachedPosition();
  return absl::OkStatus();
}

absl::Status Database::RaiseWatermarks(const Watermarks& least) {
  MutexLock lock(watermarks_mu_);
  const Watermarks watermarks = least.AtLeast(this->watermarks());
  if (watermarks == this->watermarks()) return absl::OkStatus();
  if (const Index trimmed = watermarks.log_trimmed; trimmed > log_trimmed_) {
    if (const std::optional<int64_t> micros = EntryMicros(trimmed)) {
      Engine::WriteSet writes(*engine_);
      writes.Put(Column::kMeta, LogStart::kKey, LogStart{trimmed, *micros}.Encode());
      QS_RETURN_IF_ERROR(engine_->Write(writes, /*sync=*/false));
    }
  }
  QS_RETURN_IF_ERROR(PutMeta(Watermarks::kKey, watermarks.Encode()));
  expired_ = watermarks.expired;
  log_trimmed_ = watermarks.log_trimmed;
  return absl::OkStatus();
}

absl::StatusOr<Lookup> Database::Read(Column column, std::string_view key,
                                      const Engine::Snapshot& snapshot) const {
  Lookup found;
  QS_RETURN_IF_ERROR(engine_->Get(column, key, snapshot, [&](std::string_view encoded) {
    const absl::StatusOr<Record> record = Record::Decode(encoded);
    if (record.ok()) found = Lookup::Of(*record);
    return record.status();
  }));
  return found;
}

absl::Status Database::CheckReached(Index index) const {
  if (index <= this->index()) return absl::OkStatus();
  // The caller may have seen a commit that has not been announced yet.
  QS_ASSIGN_OR_RETURN(const std::optional<Head> head, ReadMeta<Head>(Head::kKey));
  const Index reached = head.value_or(Head()).index;
  if (index <= reached) return absl::OkStatus();
  return absl::OutOfRangeError(
      fmt::format("index {} is in the future: this node is at {}", index, reached));
}

absl::Status Database::CheckHistoryKept(Index index) const {
  const Index start = history_start();
  if (index >= start) return absl::OkStatus();
  return absl::OutOfRangeError(
      fmt::format("index {} is too old: this node's history starts at {}", index, start));
}

StoredResult Database::FindAt(std::string_view key, Index index, int64_t* expires_micros) const {
  QS_RETURN_IF_ERROR(CheckReached(index));
  QS_ASSIGN_OR_RETURN(Lookup current, Find(key));
  if (expires_micros != nullptr) *expires_micros = current.expires_micros();
  if (!current.absent() && current.id()->index <= index) return current.TakeEntry();

  // The commit that replaced the version also moved it into history, atomically. So although the
  // two reads share no snapshot, this later one finds it.
  Engine::Iterator it =
      engine_->NewIterator(Column::kHistory, nullptr, /*bulk=*/false, HistoryKey(key, UINT64_MAX));
  it.Seek(HistoryKey(key, index + 1));
  QS_RETURN_IF_ERROR(it.status());
  if (it.valid()) {
    QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
    if (expires_micros != nullptr) *expires_micros = record.expires_micros;
    if (record.id.index <= index) return HistoricalValue(key, record);
  }
  QS_RETURN_IF_ERROR(CheckHistoryKept(index));
  return std::nullopt;
}

StoredResult Database::HistoricalValue(std::string_view key, const Record& record) const {
  if (record.bytes) return record.ToEntry();
  return engine_->health().Note(
      Column::kHistory,
      absl::DataLossError(fmt::format("a version of {} has lost its value", Quote(key))));
}

std::optional<int64_t> Database::EntryMicros(Index index) const {
  std::optional<int64_t> micros;
  const auto read = [&micros](std::string_view encoded) {
    const absl::StatusOr<LogEntry> entry = LogEntry::DecodeHeader(encoded);
    if (entry.ok()) micros = entry->unix_micros;
    return absl::OkStatus();
  };
  engine_->Get(Column::kLog, LogKey(index), nullptr, read).IgnoreError();
  return micros;
}

absl::Status Database::CheckLogEntry(const Engine::Iterator& it, Index index) const {
  QS_RETURN_IF_ERROR(it.status());
  if (it.valid() && TrailingIndex(it.key()) == index) return absl::OkStatus();
  // The tables read without error, so a whole write has been lost, with its changes to the data.
  return engine_->health().NoteIncomplete(
      absl::DataLossError(fmt::format("write {} has vanished", index)));
}

absl::Status Database::ReadLog(
    Index first, Index last,
    absl::FunctionRef<absl::StatusOr<bool>(std::string_view)> visit) const {
  if (first > last) return absl::OkStatus();
  Engine::Iterator it = engine_->NewIterator(Column::kLog, nullptr, /*bulk=*/true);
  // An open iterator keeps its files, so what is untrimmed now stays readable.
  if (const Index trimmed = log_trimmed_; first <= trimmed) {
    return absl::OutOfRangeError(
        fmt::format("index {} is too old: this node's log starts at {}", first, trimmed + 1));
  }
  it.Seek(LogKey(first));
  for (Index index = first;; ++index, it.Next()) {
    if (absl::Status status = CheckLogEntry(it, index); !status.ok()) {
      // A damaged log is about to be dropped, so readers get the OutOfRange of a trimmed log now.
      const bool only_log = absl::IsDataLoss(status) && !engine_->health().incomplete();
      return only_log ? absl::OutOfRangeError(status.message()) : status;
    }
    QS_ASSIGN_OR_RETURN(const bool more, visit(it.value()));
    if (!more || index == last) return absl::OkStatus();
  }
}

absl::StatusOr<Index> Database::WalkCommitTimes(
    Index after, absl::FunctionRef<bool(const CommitTime&)> pass) const {
  const Index last = index();
  if (after >= last) return after;
  Engine::Iterator it = engine_->NewIterator(Column::kMeta, nullptr, /*bulk=*/false);
  for (it.Seek(CommitTime::Key(after + 1)); it.valid() && it.key().starts_with(CommitTime::kPrefix);
       it.Next()) {
    QS_ASSIGN_OR_RETURN(const CommitTime commit, CommitTime::Decode(it.key(), it.value()));
    if (commit.index > last || !pass(commit)) break;
    after = commit.index;
  }
  QS_RETURN_IF_ERROR(it.status());
  return after;
}

absl::StatusOr<std::optional<CommitTime>> Database::CommitTimeAfter(Index after) const {
  std::optional<CommitTime> first;
  QS_RETURN_IF_ERROR(WalkCommitTimes(after, [&](const CommitTime& commit) {
                       first = commit;
                       return false;
                     }).status());
  return first;
}

absl::Status Database::Flush() {
  MutexLock lock(flush_mu_);
  const uint64_t bytes = unflushed_bytes_;
  const uint64_t value_bytes = unflushed_value_bytes_;
  QS_RETURN_IF_ERROR(engine_->Flush());
  MeasureValues();
  unflushed_bytes_ -= bytes;
  unflushed_value_bytes_ -= value_bytes;
  return absl::OkStatus();
}

absl::Status Database::Evict(Evictor evictor) {
  const auto swap_evictor = [&] {
    MutexLock lock(evictor_mu_);
    evictor_.swap(evictor);
  };
  swap_evictor();
  absl::Status status = engine_->Compact(Column::kValues);
  swap_evictor();
  MeasureValues();
  return status;
}

bool Database::ShouldDrop(Column column, std::string_view key, std::string_view value) {
  switch (column) {
    case Column::kHistory:
      return TrailingIndex(key) <= expired_;
    case Column::kLog:
      return TrailingIndex(key) <= log_trimmed_;
    case Column::kMeta: {
      if (key.starts_with(ClockStep::kPrefix)) return TrailingIndex(key) <= log_trimmed_;
      if (!key.starts_with(CommitTime::kPrefix)) return false;
      const CommitTime unreadable{TrailingIndex(key), 0, {}};
      return CommitTime::Decode(key, value).value_or(unreadable).Expendable(watermarks());
    }
    case Column::kValues: {
      MutexLock lock(evictor_mu_);
      if (!evictor_) return false;
      const absl::StatusOr<Record> record = Record::Decode(value);
      return !record.ok() || evictor_(key, record->id);
    }
    case Column::kData:
      break;
  }
  return false;
}

}  // namespace qs::internal
