#include "lib/db/write_list.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lib/db/stored.h"
#include "lib/storage/log_entry.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

class WriteLister {
 public:
  WriteLister(const Core& core, const Database& database, const WriteQuery& query,
              const std::function<bool()>& abandoned)
      : core_(core),
        database_(database),
        query_(query),
        abandoned_(abandoned),
        last_(std::min(query.last, database.index())),
        log_(database.engine().NewIterator(Column::kLog, nullptr, /*bulk=*/true)),
        steps_(database.engine().NewIterator(Column::kMeta, nullptr, /*bulk=*/false)) {}

  absl::StatusOr<WriteList> List() && {
    // An open iterator keeps its files, so what is untrimmed now stays readable.
    list_.first_index = database_.watermarks().log_trimmed + 1;
    QS_ASSIGN_OR_RETURN(const auto start, database_.ReadMeta<LogStart>(LogStart::kKey));
    // That record is written just before the watermark rises, so it may be ahead.
    if (start && start->trimmed + 1 >= list_.first_index) {
      list_.first_index = start->trimmed + 1;
      list_.starts_after = absl::FromUnixMicros(start->unix_micros);
    }
    const Index first = std::max(query_.first, list_.first_index);
    for (Index last = last_; last >= first && !full();) {
      QS_ASSIGN_OR_RETURN(const Index step, LastClockStep(last));
      const Index begin = std::max(step, first);
      QS_RETURN_IF_ERROR(ListRun(begin, last));
      last = begin - 1;
    }
    return std::move(list_);
  }

 private:
  bool full() const { return query_.limit != 0 && list_.writes.size() >= query_.limit; }

  // The last entry up to `index` at which the root's clock went back, or 0.
  absl::StatusOr<Index> LastClockStep(Index index) {
    steps_.SeekAtOrBefore(ClockStep::Key(index));
    QS_RETURN_IF_ERROR(steps_.status());
    const bool found = steps_.valid() && steps_.key().starts_with(ClockStep::kPrefix);
    return found ? TrailingIndex(steps_.key()) : 0;
  }

  // The header of entry `index`, at which the iterator must stand.
  absl::StatusOr<LogEntry> Header(Index index) const {
    constexpr Index kEntriesPerCheck = 256;
    if (core_.closed()) return ClosedError();
    if (index % kEntriesPerCheck == 0 && abandoned_ && abandoned_()) {
      return absl::CancelledError("the caller has left");
    }
    QS_RETURN_IF_ERROR(database_.CheckLogEntry(log_, index));
    return LogEntry::DecodeHeader(log_.value());
  }

  // The first index from `first` to `last` + 1 whose entry is later than the query's `until`.
  absl::StatusOr<Index> FirstTooLate(Index first, Index last) {
    if (query_.until == absl::InfiniteFuture()) return last + 1;
    for (Index end = last + 1; first < end;) {
      const Index middle = std::midpoint(first, end);
      log_.Seek(LogKey(middle));
      QS_ASSIGN_OR_RETURN(const LogEntry entry, Header(middle));
      if (absl::FromUnixMicros(entry.unix_micros) > query_.until) {
        end = middle;
      } else {
        first = middle + 1;
      }
    }
    return first;
  }

  // Lists from a run of entries whose times are in order.
  absl::Status ListRun(Index first, Index last) {
    QS_ASSIGN_OR_RETURN(const Index end, FirstTooLate(first, last));
    if (end == first) return absl::OkStatus();
    log_.Seek(LogKey(end - 1));
    for (Index index = end - 1;; --index, log_.Previous()) {
      QS_ASSIGN_OR_RETURN(const LogEntry header, Header(index));
      const absl::Time time = absl::FromUnixMicros(header.unix_micros);
      if (time < query_.since) return absl::OkStatus();
      // The time is checked again because a log from format 1 has no marks for the clock's steps.
      if (time <= query_.until && (!query_.author || *query_.author == header.author)) {
        QS_RETURN_IF_ERROR(AddIfUnderPrefix(log_.value()));
      }
      if (index == first || full()) return absl::OkStatus();
    }
  }

  absl::Status AddIfUnderPrefix(std::string_view encoded) {
    QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
    WriteRecord write{entry.index, absl::FromUnixMicros(entry.unix_micros), {}, {}, 0, 0, {}};
    uint64_t bytes = sizeof(write) + entry.author.size() + entry.message.size();
    for (const auto& [key, record] : entry.mutations) {
      if (key < query_.prefix) continue;
      if (!key.starts_with(query_.prefix)) break;
      ++(record ? write.puts : write.deletes);
      if (write.keys.size() == query_.max_keys) continue;
      write.keys.emplace_back(key);
      bytes += sizeof(std::string) + key.size();
    }
    if (!query_.prefix.empty() && write.puts + write.deletes == 0) return absl::OkStatus();
    QS_RETURN_IF_ERROR(size_.Add(bytes));
    ReadMeter::ChargeAnswer(bytes);
    write.author = entry.author;
    write.message = entry.message;
    list_.writes.push_back(std::move(write));
    return absl::OkStatus();
  }

  const Core& core_;
  const Database& database_;
  const WriteQuery& query_;
  const std::function<bool()>& abandoned_;
  const Index last_;  // Read before the iterators are opened, so that they have it.
  Engine::Iterator log_;
  Engine::Iterator steps_;
  AnswerSize size_;
  WriteList list_;
};

}  // namespace

absl::StatusOr<WriteList> ListWrites(const Core& core, const WriteQuery& query,
                                     const std::function<bool()>& abandoned) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Readable());
  // A caller may have read a key of a commit that has not been announced yet.
  if (query.last != UINT64_MAX && query.last > database->index()) core.db().AwaitCommit();
  return WriteLister(core, *database, query, abandoned).List();
}

}  // namespace qs::internal
