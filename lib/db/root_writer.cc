#include "lib/db/root_writer.h"

#include <optional>
#include <utility>

#include "lib/db/history.h"
#include "lib/storage/transaction.h"
#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// A group is closed at this size, so that a small write does not wait long for large ones.
constexpr size_t kGroupBytes = size_t{8} << 20;

std::string DescribeIndex(Index index) {
  return index == 0 ? "absent" : fmt::format("at index {}", index);
}

bool SameValue(const Record& a, const Record& b) {
  if (!a.bytes || !b.bytes || a.id.length != b.id.length) return false;
  if (a.id.encoding == b.id.encoding && a.bytes == b.bytes) return true;
  if (a.id.encoding == Encoding::kRaw && b.id.encoding == Encoding::kRaw) return false;
  // The same bytes have another encoding after a change of settings or of zstd.
  const absl::StatusOr<Entry> first = Decode(a.ToEntry());
  const absl::StatusOr<Entry> second = Decode(b.ToEntry());
  return first.ok() && second.ok() && first->value == second->value;
}

// What a batch does to the data as it stands.
class Effect {
 public:
  Effect(Transaction& transaction, const PreparedBatch& batch)
      : transaction_(transaction),
        batch_(batch),
        index_(transaction.head().index + 1),
        keys_(transaction.head().keys),
        changes_(batch.mutations()) {}

  // Aborted if a condition does not hold.
  absl::Status CheckConditions() {
    std::string_view previous;
    Index actual = 0;
    for (size_t i = 0; i < batch_.conditions(); ++i) {
      const auto [key, required] = batch_.condition(i);
      if (std::exchange(previous, key) != key) {
        QS_ASSIGN_OR_RETURN(const std::optional<Record> record, transaction_.Current(key));
        QS_RETURN_IF_ERROR(CountRead(record));
        actual = record ? record->id.index : 0;
      }
      if (actual != required) {
        return absl::AbortedError(fmt::format("condition failed: key {} is {}, not {}", Quote(key),
                                              DescribeIndex(actual), DescribeIndex(required)));
      }
    }
    return absl::OkStatus();
  }

  // Finds the mutations that change something, and retires the records that they replace.
  absl::Status FindChanges() {
    constexpr size_t kMaxHeaderBytes = 32;
    for (size_t i = 0; i < batch_.mutations(); ++i) {
      const auto [key, record] = batch_.mutation(i, index_);
      QS_ASSIGN_OR_RETURN(const std::optional<Record> old, transaction_.Current(key));
      const bool conditioned = batch_.HasCondition(key);
      if (!conditioned) QS_RETURN_IF_ERROR(CountRead(old));
      if (old && record ? !conditioned && SameValue(*old, *record) : !old && !record) continue;
      if (old) transaction_.Retire(key, *old);
      changes_[i] = true;
      ++count_;
      keys_ = keys_ + (record ? 1 : 0) - (old ? 1 : 0);
      max_bytes_ += kMaxHeaderBytes + key.size() + (record ? record->bytes->size() : 0);
    }
    return absl::OkStatus();
  }

  // Also adds the sealed entry to `entries`, if given.
  absl::Status Log(uint64_t epoch, absl::Time now, std::string* entries) {
    LogEntry entry{0, index_, epoch, absl::ToUnixMicros(now), keys_, {}};
    std::string encoded = entry.EncodeHeader();
    encoded.reserve(encoded.size() + max_bytes_);
    ForEachChange([&](const Mutation& mutation) { AppendMutation(encoded, mutation); });
    entry.Seal(encoded, transaction_.head().hash);
    if (entries != nullptr) PutBytes(*entries, encoded);
    return transaction_.Log(entry, count_, encoded);
  }

  void Apply() {
    ForEachChange([this](const Mutation& mutation) { transaction_.Apply(mutation); });
  }

 private:
  absl::Status CountRead(const std::optional<Record>& record) {
    if (record) read_bytes_ += record->bytes.value_or("").size();
    if (read_bytes_ <= kMaxReplacedBytes) return absl::OkStatus();
    return absl::InvalidArgumentError(fmt::format(
        "the batch's keys hold more than {} bytes, the most that one batch may replace; split it",
        kMaxReplacedBytes));
  }

  template <typename Visit>
  void ForEachChange(const Visit& visit) const {
    for (size_t i = 0; i < changes_.size(); ++i) {
      if (changes_[i]) visit(batch_.mutation(i, index_));
    }
  }

  Transaction& transaction_;
  const PreparedBatch& batch_;
  const Index index_;
  uint64_t keys_;              // In the database afterwards.
  std::vector<bool> changes_;  // Whether each mutation changes something.
  size_t count_ = 0;
  size_t max_bytes_ = 0;  // An upper bound on the encoded size of the changes.
  uint64_t read_bytes_ = 0;
};

}  // namespace

struct RootWriter::Request {
  Request(PreparedBatch batch, RequestId request_id)
      : batch(std::move(batch)), request_id(request_id) {}

  PreparedBatch batch;
  const RequestId request_id;
  absl::StatusOr<Index> result;
};

struct RootWriter::Group {
  std::vector<Request*> members;
  size_t bytes = 0;
};

absl::StatusOr<RootWriter*> RootWriter::Of(const Core& core) {
  QS_RETURN_IF_ERROR(core.CheckLeads());
  if (RootWriter* writer = core.parts().writer()) return writer;
  return absl::FailedPreconditionError("this root was opened as a replica, only to be read");
}

absl::StatusOr<Index> RootWriter::Write(const Batch& batch, RequestId request_id) {
  QS_RETURN_IF_ERROR(batch.Validate());  // Before any time goes into compressing it.
  PreparedBatch prepared = NewBatch();
  for (const auto& [key, index] : batch.conditions()) {
    QS_RETURN_IF_ERROR(prepared.Require(key, index));
  }
  for (const auto& [key, value] : batch.operations()) QS_RETURN_IF_ERROR(prepared.Add(key, value));
  return Write(std::move(prepared), request_id);
}

absl::StatusOr<Index> RootWriter::Write(PreparedBatch batch, RequestId request_id) {
  QS_RETURN_IF_ERROR(core_.CheckLeads());
  if (request_id.nonce != 0 && shared_ == nullptr) {
    return absl::FailedPreconditionError("this root is not on etcd, so it cannot honour a ticket");
  }
  batch.Sort();
  encodes_ += batch.encodes().count;
  encode_input_bytes_ += batch.encodes().input_bytes;
  encode_output_bytes_ += batch.encodes().output_bytes;
  Request request(std::move(batch), request_id);
  Submit(request);
  return std::move(request.result);
}

void RootWriter::Submit(Request& request) {
  Group own;
  std::optional<std::promise<void>> leading;
  std::shared_future<void> awaited;  // This group's commit; for its leader, the one before.
  {
    MutexLock lock(mu_);
    awaited = committed_;
    if (open_group_ == nullptr) {
      open_group_ = &own;
      committed_ = leading.emplace().get_future();
    }
    Group& group = *open_group_;
    group.members.push_back(&request);
    group.bytes += request.batch.size_bytes();
    if (group.bytes >= kGroupBytes || (shared_ && group.members.size() == SharedLog::kMaxWrites)) {
      open_group_ = nullptr;
    }
  }
  if (awaited.valid()) awaited.wait();
  if (!leading) return;
  {
    MutexLock lock(mu_);
    if (open_group_ == &own) open_group_ = nullptr;
  }
  shared_ ? CommitShared(own.members) : CommitGroup(own.members);
  leading->set_value();
}

void RootWriter::CommitGroup(const std::vector<Request*>& group) {
  size_t next = 0;
  const auto append_some = [&](Transaction& transaction) -> absl::Status {
    Database& database = transaction.database();
    // The first write after opening, or after a promote, starts a new epoch.
    if (const std::shared_ptr<const Lineage> lineage = database.lineage();
        lineage->epochs.empty() || lineage->epochs.back().id != epoch_) {
      QS_RETURN_IF_ERROR(
          database.SetLineage(lineage->Branch(database.index(), lineage->generation())));
      epoch_ = database.lineage()->epochs.back().id;
    }
    while (next < group.size() && !transaction.full()) {
      QS_RETURN_IF_ERROR(Append(transaction, *group[next], epoch_, nullptr));
      // Frees a large batch now, since RocksDB is about to make its own copy.
      if (transaction.full()) group[next]->batch = NewBatch();
      ++next;
    }
    return absl::OkStatus();
  };
  while (next < group.size()) {
    const size_t first = next;
    const absl::Status status = core_.db().Commit(append_some);
    if (status.ok()) continue;
    // Refused batches get this error too: their refusal may rest on a write that has now failed.
    for (size_t i = first; i < group.size(); ++i) group[i]->result = status;
    return;
  }
}

void RootWriter::CommitShared(const std::vector<Request*>& group) {
  std::vector<RequestId> request_ids;
  request_ids.reserve(group.size());
  for (const Request* request : group) request_ids.push_back(request->request_id);
  std::vector<absl::StatusOr<Index>> results =
      shared_->Commit(std::move(request_ids),
                      [&](size_t i, Transaction& transaction, uint64_t epoch,
                          std::string& entries) -> absl::StatusOr<Index> {
                        QS_RETURN_IF_ERROR(Append(transaction, *group[i], epoch, &entries));
                        return group[i]->result;
                      });
  QS_DCHECK(results.size() == group.size());
  for (size_t i = 0; i < group.size(); ++i) group[i]->result = std::move(results[i]);
}

absl::Status RootWriter::Append(Transaction& transaction, Request& request, uint64_t epoch,
                                std::string* entries) {
  Effect effect(transaction, request.batch);
  transaction.BeginEntry();
  absl::Status status = effect.CheckConditions();
  if (status.ok()) status = effect.FindChanges();
  if (IsRefusal(status)) {
    transaction.AbandonEntry();
    request.result = status;
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(status);
  QS_RETURN_IF_ERROR(effect.Log(epoch, core_.runtime().Wall(), entries));
  effect.Apply();
  request.result = transaction.head().index;
  return absl::OkStatus();
}

absl::StatusOr<Index> RootWriter::Revert(Index first, Index last, RequestId request_id) {
  // Another root may have acknowledged `last` a moment ago. If not, PlanRevert says so.
  if (shared_) core_.WaitFor(last, Deadline::After(absl::Seconds(1))).IgnoreError();
  const absl::StatusOr<Batch> plan = PlanRevert(core_, first, last);
  if (!plan.ok() && (request_id.nonce == 0 || shared_ == nullptr)) return plan.status();
  // Planning may have failed because an earlier try of this same revert has been committed.
  absl::StatusOr<Index> index = plan.ok() ? Write(*plan, request_id) : shared_->Recall(request_id);
  if (absl::IsNotFound(index.status())) return plan.status();
  if (!absl::IsAborted(index.status())) return index;
  return Annotate(index.status(), fmt::format("a key has changed since index {}", last));
}

void RootWriter::Report(NodeStats& stats) {
  stats.encodes = encodes_;
  stats.encode_input_bytes = encode_input_bytes_;
  stats.encode_output_bytes = encode_output_bytes_;
}

}  // namespace qs::internal
