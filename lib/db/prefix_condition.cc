// There are two ways to tell. Reading the log is quick if little has been written since, and
// reading the prefix's records and their history is quick if the prefix is small. Neither size is
// known beforehand, so both are tried in turn with a growing budget, which costs a few times the
// cheaper.
#include "lib/db/prefix_condition.h"

#include <cstdint>
#include <string>

#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Each way returns OK if nothing has changed, Aborted if something has, and ResourceExhausted if it
// has spent its budget. Any other error means that this way cannot tell.
class PrefixCheck {
 public:
  PrefixCheck(const Database& database, std::string_view prefix, Index since)
      : database_(database), prefix_(prefix), since_(since), next_entry_(since + 1) {}

  absl::Status ByLog(int64_t budget_bytes) {
    budget_bytes_ = budget_bytes;
    const auto check = [this](std::string_view encoded) -> absl::StatusOr<bool> {
      QS_RETURN_IF_ERROR(Spend(encoded.size()));
      QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
      for (const Mutation& mutation : entry.mutations) {
        if (mutation.key.starts_with(prefix_)) return Changed(mutation.key, entry.index);
        if (mutation.key > prefix_) break;
      }
      ++next_entry_;
      return true;
    };
    return database_.ReadLog(next_entry_, database_.index(), check);
  }

  absl::Status ByVersions(int64_t budget_bytes) {
    budget_bytes_ = budget_bytes;
    QS_RETURN_IF_ERROR(database_.CheckHistoryKept(since_));
    QS_RETURN_IF_ERROR(CheckRecords());
    QS_RETURN_IF_ERROR(CheckHistory());
    return database_.CheckHistoryKept(since_);
  }

 private:
  absl::Status Spend(size_t bytes) {
    constexpr int64_t kStepBytes = 256;  // What a step of an iterator costs besides its bytes.
    budget_bytes_ -= static_cast<int64_t>(bytes) + kStepBytes;
    return budget_bytes_ >= 0 ? absl::OkStatus() : absl::ResourceExhaustedError("");
  }

  absl::Status Changed(std::string_view key, Index index) const {
    return absl::AbortedError(
        fmt::format("condition failed: prefix {} has changed since index {}: write {} changed {}",
                    Quote(prefix_), since_, index, Quote(key)));
  }

  absl::Status CheckRecords() {
    Engine::Iterator it =
        database_.engine().NewIterator(Column::kData, nullptr, /*bulk=*/true, PrefixEnd(prefix_));
    for (it.Seek(prefix_); it.valid(); it.Next()) {
      QS_RETURN_IF_ERROR(Spend(it.value().size()));
      QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
      if (record.id.index > since_) return Changed(it.key(), record.id.index);
    }
    return it.status();
  }

  // This finds the deletes. History is ordered by the length of the key first, so the prefix has a
  // range in it for each length.
  absl::Status CheckHistory() {
    Engine::Iterator it = database_.engine().NewIterator(Column::kHistory, nullptr, /*bulk=*/true);
    for (it.Seek(""); it.valid();) {
      const std::string length = Varints({KeyOfVersion(it.key()).size()});
      const std::string range = length + prefix_;
      QS_RETURN_IF_ERROR(Spend(it.value().size()));
      for (it.Seek(range); it.valid() && it.key().starts_with(range); it.Next()) {
        QS_RETURN_IF_ERROR(Spend(it.value().size()));
        const std::string_view key = KeyOfVersion(it.key());
        const Index superseded = TrailingIndex(it.key());
        if (superseded > since_ && key.starts_with(prefix_)) return Changed(key, superseded);
      }
      QS_RETURN_IF_ERROR(it.status());
      it.Seek(PrefixEnd(length));
    }
    return it.status();
  }

  const Database& database_;
  const std::string prefix_;
  const Index since_;
  Index next_entry_;  // The log before it has been checked.
  int64_t budget_bytes_ = 0;
};

}  // namespace

absl::Status CheckPrefixUnchanged(const Database& database, std::string_view prefix, Index since) {
  constexpr int64_t kFirstBudgetBytes = int64_t{64} << 10;
  const auto unknown = [&](const std::string& reason) {
    return absl::AbortedError(fmt::format(
        "condition failed: cannot tell whether prefix {} has changed since index {}: {}",
        Quote(prefix), since, reason));
  };
  if (since > database.index()) return unknown(fmt::format("the root is at {}", database.index()));
  const auto decided = [](const absl::Status& s) { return s.ok() || absl::IsAborted(s); };
  PrefixCheck check(database, prefix, since);
  for (int64_t budget = kFirstBudgetBytes;; budget *= 4) {
    absl::Status by_log = check.ByLog(budget);
    if (decided(by_log)) return by_log;
    absl::Status by_versions = check.ByVersions(budget);
    if (decided(by_versions)) return by_versions;
    // A fault of the disk can have the same code as a spent budget, so the budget has an end.
    const bool spent = absl::IsResourceExhausted(by_log) || absl::IsResourceExhausted(by_versions);
    if (!spent || budget > INT64_MAX / 4) return unknown(Message(by_log));
  }
}

}  // namespace qs::internal
