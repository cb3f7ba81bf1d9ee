#include "lib/db/history.h"

#include <algorithm>
#include <set>
#include <utility>

#include "lib/db/read_path.h"
#include "lib/storage/log_entry.h"
#include "lib/storage/verify.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::StatusOr<std::shared_ptr<Database>> DatabaseWithHistory(const Core& core) {
  if (core.role() == Role::kProxy) {
    return absl::FailedPreconditionError("a proxy keeps no history; ask a replica or the root");
  }
  return core.db().Readable();
}

// The keys that the entries after `from` and up to `to` changed.
absl::StatusOr<std::set<std::string>> ChangedKeys(const Core& core, const Database& database,
                                                  Index from, Index to) {
  QS_RETURN_IF_ERROR(database.CheckReached(to));
  constexpr uint64_t kSetEntryBytes = 80;
  std::set<std::string> keys;
  uint64_t bytes = 0;
  QS_RETURN_IF_ERROR(
      database.ReadLog(from + 1, to, [&](std::string_view encoded) -> absl::StatusOr<bool> {
        if (core.closed()) return ClosedError();
        QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
        for (const Mutation& mutation : entry.mutations) {
          if (keys.emplace(mutation.key).second) bytes += mutation.key.size() + kSetEntryBytes;
        }
        if (bytes <= kMaxAnswerBytes) return true;
        return absl::ResourceExhaustedError(
            "the changed keys would take over 1 GiB; ask for a shorter range");
      }));
  return keys;
}

bool ValuesDiffer(const Difference& change) {
  if (change.before && change.after) return change.before->value != change.after->value;
  return change.before || change.after;
}

// Whether a version of `key` was overwritten or deleted after `index`.
absl::StatusOr<bool> SupersededAfter(const Database& database, std::string_view key, Index index) {
  Engine::Iterator it = database.engine().NewIterator(Column::kHistory, nullptr, /*bulk=*/false,
                                                      HistoryKey(key, UINT64_MAX));
  it.Seek(HistoryKey(key, index + 1));
  QS_RETURN_IF_ERROR(it.status());
  return it.valid();
}

// Adds to `batch` what gives `key` the value and the expiry that it had before `first`.
absl::Status PlanUndo(const Database& database, const std::string& key, Index first, Index last,
                      PreparedBatch& batch) {
  int64_t expiry_before = 0;
  int64_t expiry_after = 0;
  QS_ASSIGN_OR_RETURN(const auto before, database.FindAt(key, first - 1, &expiry_before));
  QS_ASSIGN_OR_RETURN(auto after, database.FindAt(key, last, &expiry_after));
  // A condition cannot see a key that was absent, was written, and is absent again.
  QS_ASSIGN_OR_RETURN(const bool superseded, SupersededAfter(database, key, last));
  if (superseded) {
    return absl::AbortedError(fmt::format("key {} has changed since index {}", Quote(key), last));
  }
  QS_RETURN_IF_ERROR(batch.Require(key, after ? after->index : 0));
  if (!before) return after ? batch.Add(key, std::nullopt) : absl::OkStatus();
  if (after && expiry_before == expiry_after && before->length == after->length) {
    QS_ASSIGN_OR_RETURN(const Entry old_entry, Decode(*before));
    QS_ASSIGN_OR_RETURN(const Entry new_entry, Decode(*std::move(after)));
    if (old_entry.value == new_entry.value) return absl::OkStatus();
  }
  return batch.Restore(key, *before, expiry_before);
}

// Tries to answer a read at a past index from memory. Wherever the answer might be an error, as for
// an index outside the node's history, it returns kUnknown and the read from disk reports it.
Recalled RecallAt(Core& core, std::string_view key, Index index, Form form, std::string& bytes,
                  ValueId& id) {
  const ReadPoint point{index, core.cache().era()};
  const Index newest = core.index();
  if (index > newest || core.role() == Role::kProxy) return Recalled::kUnknown;
  const Recalled recalled = Recall(core, point, key, Hash(key), form, true, bytes, id);
  if (recalled != Recalled::kAbsent || index == newest) return recalled;
  const absl::StatusOr<std::shared_ptr<Database>> database = core.db().Current();
  return database.ok() && index >= (*database)->history_start() ? recalled : Recalled::kUnknown;
}

StoredResult ReadFromDiskAt(const Core& core, std::string_view key, Index index) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, DatabaseWithHistory(core));
  return database->FindAt(key, index);
}

}  // namespace

StoredResult ReadAt(Core& core, std::string_view key, Index index) {
  std::string bytes;
  ValueId id;
  const Recalled recalled = RecallAt(core, key, index, Form::kStored, bytes, id);
  if (recalled == Recalled::kFound) return ToStoredEntry(std::move(bytes), id);
  if (recalled == Recalled::kAbsent) return std::nullopt;
  return ReadFromDiskAt(core, key, index);
}

Result ReadDecodedAt(Core& core, std::string_view key, Index index) {
  std::string value;
  ValueId id;
  const Recalled recalled = RecallAt(core, key, index, Form::kDecoded, value, id);
  if (recalled == Recalled::kFound) return Entry{std::move(value), id.index};
  if (recalled == Recalled::kAbsent) return std::nullopt;
  return DecoderFor(core)(ReadFromDiskAt(core, key, index));
}

absl::StatusOr<KeyHistory> ReadHistory(const Core& core, std::string_view key, size_t limit) {
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, DatabaseWithHistory(core));
  QS_ASSIGN_OR_RETURN(const View view, View::Of(database));
  Engine::Iterator it =
      database->engine().NewIterator(Column::kHistory, view.snapshot, /*bulk=*/true);
  KeyHistory history{{}, database->history_start()};
  std::vector<Version>& versions = history.versions;
  AnswerSize size;
  const auto add = [&](std::optional<StoredEntry> stored) -> absl::Status {
    QS_RETURN_IF_ERROR(size.Add(stored));
    QS_ASSIGN_OR_RETURN(Entry entry, Decode(*std::move(stored)));
    versions.push_back({entry.index, std::move(entry.value)});
    return absl::OkStatus();
  };

  QS_ASSIGN_OR_RETURN(Lookup current, database->Find(key, &view));
  if (!current.absent()) QS_RETURN_IF_ERROR(add(current.TakeEntry()));
  for (it.SeekAtOrBefore(HistoryKey(key, UINT64_MAX));
       it.valid() && IsVersionOf(it.key(), key) && (limit == 0 || versions.size() < limit);
       it.Previous()) {
    // Before the start of history, a version that has expired would look like a delete.
    const Index superseded = TrailingIndex(it.key());
    if (superseded <= history.horizon) break;
    if (versions.empty() || versions.back().index != superseded) {
      versions.push_back({superseded, std::nullopt});
    }
    QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
    QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> version, database->HistoricalValue(key, record));
    QS_RETURN_IF_ERROR(add(std::move(version)));
  }
  QS_RETURN_IF_ERROR(it.status());
  if (limit != 0 && versions.size() > limit) versions.resize(limit);
  return history;
}

absl::Status Diff(const Core& core, Index from, Index to,
                  const std::function<absl::Status(Difference)>& visit) {
  if (from > to) {
    return absl::InvalidArgumentError(fmt::format("index {} comes after index {}", from, to));
  }
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, DatabaseWithHistory(core));
  if (from == to) return database->CheckReached(to);
  QS_RETURN_IF_ERROR(database->CheckHistoryKept(from));
  QS_ASSIGN_OR_RETURN(const std::set<std::string> keys, ChangedKeys(core, *database, from, to));
  const Decoder decode;
  for (const std::string& key : keys) {
    if (core.closed()) return ClosedError();
    Difference change{key, {}, {}};
    QS_ASSIGN_OR_RETURN(change.before, decode(database->FindAt(key, from)));
    QS_ASSIGN_OR_RETURN(change.after, decode(database->FindAt(key, to)));
    if (ValuesDiffer(change)) QS_RETURN_IF_ERROR(visit(std::move(change)));
  }
  return absl::OkStatus();
}

absl::Status PlanRevert(const Core& core, Index first, Index last, const RevertOptions& options,
                        PreparedBatch& batch) {
  if (first == 0 || first > last) {
    return absl::InvalidArgumentError(
        fmt::format("{} to {} is not a range of writes, which count from 1", first, last));
  }
  QS_RETURN_IF_ERROR(batch.SetAuthor(options.author));
  QS_RETURN_IF_ERROR(batch.SetMessage(options.message));
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, DatabaseWithHistory(core));
  QS_ASSIGN_OR_RETURN(const std::set<std::string> keys,
                      ChangedKeys(core, *database, first - 1, last));
  // The key is not named, because a caller that may write need not be one that may read.
  for (const std::string& key : keys) {
    if (CheckAllowed(options.allowed_prefixes, key).ok()) continue;
    return absl::PermissionDeniedError(
        fmt::format("writes {} to {} changed a key outside the prefixes that this token may write",
                    first, last));
  }
  for (const std::string& key : keys) {
    if (core.closed()) return ClosedError();
    const absl::Status status = PlanUndo(*database, key, first, last, batch);
    if (!absl::IsInvalidArgument(status)) QS_RETURN_IF_ERROR(status);
    QS_RETURN_IF_ERROR(Annotate(status, "too much to undo in one write; revert a shorter range"));
  }
  return database->CheckHistoryKept(first - 1);
}

absl::StatusOr<Digest> ComputeDigest(const Core& core, std::optional<Index> at,
                                     const std::function<bool()>& abandoned) {
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().Readable());
  if (at) QS_RETURN_IF_ERROR(database->CheckReached(*at));
  QS_ASSIGN_OR_RETURN(const View view, View::Of(database));
  Digest digest{at.value_or(view.head.index)};
  const bool past = digest.index < view.head.index;
  if (past && database->layout().separated()) {
    return absl::OutOfRangeError(fmt::format(
        "index {} is too old: a proxy has only its current index, {}", *at, view.head.index));
  }

  const auto stop = [&] { return core.closed() || (abandoned && abandoned()); };
  const auto add = [&](std::string_view key, const Record& record) {
    if (record.id.index <= digest.index) {
      ++digest.keys;
      digest.hash += DigestTerm(key, record);
    }
    return absl::OkStatus();
  };
  QS_RETURN_IF_ERROR(VerifyFilesLogAndHistory(view, stop));
  if (past) {
    QS_RETURN_IF_ERROR(
        VisitRecords(view, Column::kHistory, stop, [&](std::string_view key, const Record& record) {
          return TrailingIndex(key) > *at ? add(KeyOfVersion(key), record) : absl::OkStatus();
        }));
    QS_RETURN_IF_ERROR(database->CheckHistoryKept(*at));
  }
  QS_RETURN_IF_ERROR(VisitRecords(view, Column::kData, stop, add));
  if (!database->layout().separated()) return digest;

  Engine::Iterator keys =
      database->engine().NewIterator(Column::kData, view.snapshot, /*bulk=*/true);
  keys.Seek("");
  QS_RETURN_IF_ERROR(VisitRecords(
      view, Column::kValues, stop, [&](std::string_view key, const Record& held) -> absl::Status {
        // A seek costs as much as some tens of steps.
        for (int steps = 0; keys.valid() && keys.key() < key; ++steps) {
          steps < 16 ? keys.Next() : keys.Seek(key);
        }
        QS_RETURN_IF_ERROR(keys.status());
        if (keys.valid() && keys.key() == key) {
          QS_ASSIGN_OR_RETURN(const Record current, Record::Decode(keys.value()));
          if (current.id == held.id) return absl::OkStatus();
        }
        return database->engine().health().Note(
            Column::kValues,
            absl::DataLossError(fmt::format("the value held for {} is not current", Quote(key))));
      }));
  return digest;
}

}  // namespace qs::internal
