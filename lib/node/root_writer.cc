#include "lib/node/root_writer.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "lib/base/coding.h"
#include "lib/base/compression.h"
#include "lib/base/hash.h"
#include "lib/base/status.h"
#include "lib/node/history.h"
#include "lib/storage/transaction.h"

namespace qs::internal {
namespace {

// A group is closed at this size, so that a small write does not wait long for large ones.
constexpr size_t kGroupBytes = size_t{8} << 20;

std::string DescribeIndex(Index index) {
  return index == 0 ? "absent" : fmt::format("at index {}", index);
}

// Reads the current record of each of the batch's keys. InvalidArgument if they are too large.
absl::Status ReadReplaced(Transaction& transaction, const Batch& batch) {
  const uint64_t before = transaction.read_bytes();
  const auto read = [&](std::string_view key) -> absl::Status {
    QS_RETURN_IF_ERROR(transaction.Current(key).status());
    if (transaction.read_bytes() - before <= kMaxReplacedBytes) return absl::OkStatus();
    return absl::InvalidArgumentError(fmt::format(
        "the batch's keys hold more than {} bytes, the most that one batch may replace; split it",
        kMaxReplacedBytes));
  };
  for (const Batch::Condition& condition : batch.conditions())
    QS_RETURN_IF_ERROR(read(condition.key));
  for (const Batch::Operation& operation : batch.operations())
    QS_RETURN_IF_ERROR(read(operation.key));
  return absl::OkStatus();
}

// Aborted if a condition does not hold.
absl::Status CheckConditions(Transaction& transaction, const Batch& batch) {
  for (const auto& [key, required] : batch.conditions()) {
    QS_ASSIGN_OR_RETURN(const std::optional<Record> record, transaction.Current(key));
    const Index actual = record ? record->id.index : 0;
    if (actual != required) {
      return absl::AbortedError(fmt::format("condition failed: key {} is {}, not {}", Quote(key),
                                            DescribeIndex(actual), DescribeIndex(required)));
    }
  }
  return absl::OkStatus();
}

bool SameValue(const Record& a, const Record& b) {
  if (a.id.length != b.id.length) return false;
  if (a.id.encoding == b.id.encoding && a.bytes == b.bytes) return true;
  if (a.id.encoding == Encoding::kRaw && b.id.encoding == Encoding::kRaw) return false;
  // The same bytes have another encoding after a change of settings or of zstd.
  const absl::StatusOr<Entry> first = Decode(a.ToEntry());
  const absl::StatusOr<Entry> second = Decode(b.ToEntry());
  return first.ok() && second.ok() && first->value == second->value;
}

}  // namespace

struct RootWriter::Request {
  Request(const Batch& batch, Ticket ticket) : batch(batch), ticket(ticket) {}

  const Batch& batch;
  const Ticket ticket;
  std::vector<Mutation> mutations;  // Their records have no index yet.
  std::deque<std::string> frames;   // The compressed values.
  absl::StatusOr<Index> result;
};

struct RootWriter::Group {
  std::vector<Request*> members;
  size_t bytes = 0;
};

absl::StatusOr<RootWriter*> RootWriter::Of(const Core& core) {
  if (auto* writer = core.Find<RootWriter>()) return writer;
  return absl::FailedPreconditionError(
      fmt::format("this node is a {}; only the root accepts writes", RoleName(core.role())));
}

void RootWriter::Prepare(Request& request) {
  std::vector<const Batch::Operation*> operations;
  operations.reserve(request.batch.operations().size());
  for (const Batch::Operation& operation : request.batch.operations()) {
    operations.push_back(&operation);
  }
  std::stable_sort(operations.begin(), operations.end(),
                   [](const auto* a, const auto* b) { return a->key < b->key; });

  request.mutations.reserve(operations.size());
  for (size_t i = 0; i < operations.size(); ++i) {
    const auto& [key, value] = *operations[i];
    if (i + 1 < operations.size() && operations[i + 1]->key == key) continue;  // The last wins.
    Mutation& mutation = request.mutations.emplace_back(Mutation{key, std::nullopt});
    if (!value) continue;
    Record record{{.length = static_cast<uint32_t>(value->size())}, *value};
    if (value->size() >= compression_.min_bytes) {
      if (std::optional<std::string> frame = Compress(*value, compression_.level)) {
        record.id.encoding = Encoding::kZstd;
        record.bytes = request.frames.emplace_back(*std::move(frame));
        ++encodes_;
        encode_input_bytes_ += value->size();
        encode_output_bytes_ += record.bytes->size();
      }
    }
    record.id.checksum = Checksum(*record.bytes);
    mutation.record = record;
  }
}

absl::StatusOr<Index> RootWriter::Write(const Batch& batch, Ticket ticket) {
  QS_RETURN_IF_ERROR(batch.Validate());
  if (ticket.nonce != 0 && shared_ == nullptr) {
    return absl::FailedPreconditionError("this root is not on etcd, so it cannot honour a ticket");
  }
  Request request(batch, ticket);
  Prepare(request);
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
    if (gathering_ == nullptr) {
      gathering_ = &own;
      committed_ = leading.emplace().get_future();
    }
    Group& group = *gathering_;
    group.members.push_back(&request);
    group.bytes += request.batch.size_bytes();
    if (group.bytes >= kGroupBytes || (shared_ && group.members.size() == SharedLog::kMaxWrites)) {
      gathering_ = nullptr;
    }
  }
  if (awaited.valid()) awaited.wait();
  if (!leading) return;
  {
    MutexLock lock(mu_);
    if (gathering_ == &own) gathering_ = nullptr;
  }
  shared_ ? CommitShared(own.members) : CommitGroup(own.members);
  leading->set_value();
}

void RootWriter::CommitGroup(const std::vector<Request*>& group) {
  size_t next = 0;
  const auto append_some = [&](Transaction& transaction) -> absl::Status {
    if (epoch_ == 0) {
      Database& database = transaction.database();
      const std::shared_ptr<const Lineage> lineage = database.lineage();
      QS_RETURN_IF_ERROR(
          database.SetLineage(lineage->Branch(database.index(), lineage->generation())));
      epoch_ = database.lineage()->epochs.back().id;
    }
    while (next < group.size() && !transaction.full()) {
      QS_RETURN_IF_ERROR(Append(transaction, *group[next++], epoch_, nullptr));
    }
    return absl::OkStatus();
  };
  while (next < group.size()) {
    const size_t first = next;
    const absl::Status status = core_.Commit(append_some);
    if (status.ok()) continue;
    // Refusals go too: they may rest on an earlier batch of the commit.
    for (size_t i = first; i < group.size(); ++i) group[i]->result = status;
    return;
  }
}

void RootWriter::CommitShared(const std::vector<Request*>& group) {
  std::vector<Ticket> tickets;
  tickets.reserve(group.size());
  for (const Request* request : group) tickets.push_back(request->ticket);
  std::vector<absl::StatusOr<Index>> results =
      shared_->Commit(std::move(tickets),
                      [&](size_t i, Transaction& transaction, uint64_t epoch,
                          std::string& entries) -> absl::StatusOr<Index> {
                        QS_RETURN_IF_ERROR(Append(transaction, *group[i], epoch, &entries));
                        return group[i]->result;
                      });
  for (size_t i = 0; i < group.size(); ++i) group[i]->result = std::move(results[i]);
}

absl::Status RootWriter::Append(Transaction& transaction, Request& request, uint64_t epoch,
                                std::string* entries) {
  absl::Status conditions = ReadReplaced(transaction, request.batch);
  if (conditions.ok()) conditions = CheckConditions(transaction, request.batch);
  if (IsRefusal(conditions)) {
    request.result = conditions;
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(conditions);
  absl::flat_hash_set<std::string_view> conditioned;
  for (const Batch::Condition& condition : request.batch.conditions()) {
    conditioned.insert(condition.key);
  }

  const Head head = transaction.head();
  LogEntry entry{0, head.index + 1, epoch, absl::ToUnixMicros(core_.clock().Wall()), head.keys, {}};
  entry.mutations.reserve(request.mutations.size());
  for (Mutation mutation : request.mutations) {
    QS_ASSIGN_OR_RETURN(const std::optional<Record> old, transaction.Current(mutation.key));
    const bool unchanged = old && mutation.record ? !conditioned.contains(mutation.key) &&
                                                        SameValue(*old, *mutation.record)
                                                  : !old && !mutation.record;
    if (unchanged) continue;
    if (mutation.record) mutation.record->id.index = entry.index;
    entry.keys = entry.keys + (mutation.record ? 1 : 0) - (old ? 1 : 0);
    entry.mutations.push_back(mutation);
  }
  request.result = entry.index;
  const std::string sealed = entry.Seal(head.hash);
  if (entries != nullptr) PutBytes(*entries, sealed);
  return transaction.Append(entry, sealed);
}

absl::StatusOr<Index> RootWriter::Revert(Index first, Index last, Ticket ticket) {
  // Another root may have acknowledged `last` a moment ago. If not, PlanRevert says so.
  if (shared_) core_.WaitFor(last, Deadline::After(absl::Seconds(1))).IgnoreError();
  const absl::StatusOr<Batch> plan = PlanRevert(core_, first, last);
  if (!plan.ok() && (ticket.nonce == 0 || shared_ == nullptr)) return plan.status();
  // The change that spoils the plan may be this very revert, sent before.
  absl::StatusOr<Index> index = plan.ok() ? Write(*plan, ticket) : shared_->Recall(ticket);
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
