#include "lib/storage/verify.h"

#include <optional>

#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::Status VerifyLog(const View& view, absl::FunctionRef<bool()> abandoned) {
  const Database& database = *view.database;
  Engine::Iterator it = database.engine().NewIterator(Column::kLog, nullptr, /*bulk=*/true);
  // An open iterator keeps its files, so what is untrimmed now stays readable.
  const Index first = database.watermarks().log_trimmed + 1;
  std::optional<uint64_t> previous;
  it.Seek(LogKey(first));
  for (Index index = first; index <= view.head.index; ++index, it.Next()) {
    if (abandoned()) return ClosedError();
    QS_RETURN_IF_ERROR(database.CheckLogEntry(it, index));
    const auto hash = ByteReader(it.value()).Fixed<uint64_t>();
    // A proxy's entries lack the values that their hashes cover.
    if ((previous && !database.layout().separated() && !Follows(it.value(), *previous)) ||
        (index == view.head.index && hash != view.head.hash)) {
      return absl::DataLossError(fmt::format("entry {} of the log has the wrong hash", index));
    }
    previous = hash;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckKeyCount(const View& view, uint64_t keys) {
  if (keys == view.head.keys) return absl::OkStatus();
  return view.database->engine().health().NoteIncomplete(
      absl::DataLossError(fmt::format("found {} of {} keys", keys, view.head.keys)));
}

absl::Status CheckComplete(const std::shared_ptr<Database>& database) {
  QS_ASSIGN_OR_RETURN(const View view, View::Of(database));
  Engine& engine = database->engine();
  uint64_t keys = 0;
  Engine::Iterator data = engine.NewIterator(Column::kData, view.snapshot, /*bulk=*/true);
  for (data.Seek(""); data.valid(); data.Next()) ++keys;
  QS_RETURN_IF_ERROR(data.status());
  QS_RETURN_IF_ERROR(CheckKeyCount(view, keys));

  // Writes that only replaced values leave the count as it was, but a gap in the log. A table of
  // the log that cannot be read says nothing about the data.
  Index next = database->watermarks().log_trimmed + 1;
  Engine::Iterator log = engine.NewIterator(Column::kLog, view.snapshot, /*bulk=*/true);
  for (log.Seek(LogKey(next)); log.valid() && TrailingIndex(log.key()) == next; log.Next()) ++next;
  if (next > view.head.index || !log.status().ok()) return absl::OkStatus();
  return database->CheckLogEntry(log, next);
}

absl::Status VerifyFilesLogAndHistory(const View& view, absl::FunctionRef<bool()> abandoned) {
  Engine& engine = view.database->engine();
  // Goes on after a failure, so that one repair can deal with all the damage.
  absl::Status status = engine.VerifySynced();
  for (const Column column : view.database->layout().columns()) {
    absl::Status found = engine.VerifyTables(column, abandoned);
    if (found.ok() && column == Column::kLog) {
      found = engine.health().Note(column, VerifyLog(view, abandoned));
    } else if (found.ok() && column == Column::kHistory) {
      found = VisitRecords(view, column, abandoned, [](auto&&...) { return absl::OkStatus(); });
    }
    status.Update(column == Column::kData ? found : Annotate(found, Describe(column)));
  }
  return status;
}

absl::Status VisitRecords(const View& view, Column column, absl::FunctionRef<bool()> abandoned,
                          absl::FunctionRef<absl::Status(std::string_view, const Record&)> visit) {
  Engine& engine = view.database->engine();
  Engine::Iterator it = engine.NewIterator(column, view.snapshot, /*bulk=*/true);
  uint64_t count = 0;
  for (it.Seek(""); it.valid(); it.Next()) {
    if (++count % 1024 == 0 && abandoned()) return ClosedError();
    const absl::StatusOr<Record> record = Record::Decode(it.value());
    if (!record.ok() || (record->bytes && !record->id.Matches(*record->bytes))) {
      return engine.health().Note(
          column, absl::DataLossError(
                      fmt::format("the value of {} does not match its checksum", Quote(it.key()))));
    }
    QS_RETURN_IF_ERROR(visit(it.key(), *record));
  }
  QS_RETURN_IF_ERROR(it.status());
  return column == Column::kData ? CheckKeyCount(view, count) : absl::OkStatus();
}

}  // namespace qs::internal
