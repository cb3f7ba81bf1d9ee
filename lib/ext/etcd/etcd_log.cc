#include "lib/ext/etcd/etcd_log.h"

#include <algorithm>
#include <utility>

#include "lib/ext/etcd/etcd_client.h"
#include "lib/replication/chunk.h"
#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kTimePerMebibyte = absl::Seconds(4);
// A request of this size, plus one more piece and a round's outcomes, is below etcd's 1.5 MiB.
constexpr size_t kRequestBytes = size_t{768} << 10;
constexpr uint64_t kRoundOverheadBytes = 256;

// Builds one of etcd's transactions. An empty `end` means the one key, and any other a range.
struct Txn {
  Txn& If(std::string key, int64_t mod_revision,
          etcd::Compare::Relation relation = etcd::Compare::EQUAL) {
    etcd::Compare& condition = *message.add_conditions();
    condition.set_relation(relation);
    condition.set_target(etcd::Compare::MOD_REVISION);
    condition.set_key(std::move(key));
    condition.set_mod_revision(mod_revision);
    return *this;
  }

  // The member that takes a call may be of another cluster than the one that gave `state`.
  Txn& IfSameLog(std::string lineage_key, const EtcdLog::State& state) {
    QS_DCHECK(state.lineage.has_value());
    etcd::Compare& condition = *message.add_conditions();
    condition.set_target(etcd::Compare::VALUE);
    condition.set_key(std::move(lineage_key));
    condition.set_value(state.lineage->Encode());
    return *this;
  }

  etcd::Range& Get(std::string key, std::string end = "") {
    return SetRange(*message.add_operations()->mutable_get(), std::move(key), std::move(end));
  }

  Txn& Put(std::string key, std::string value) {
    etcd::Put& put = *message.add_operations()->mutable_put();
    put.set_key(std::move(key));
    put.set_value(std::move(value));
    return *this;
  }

  Txn& Erase(std::string key, std::string end = "") {
    SetRange(*message.add_operations()->mutable_erase(), std::move(key), std::move(end));
    return *this;
  }

  absl::Status RunOn(EtcdClient& client) const { return client.Run(message).status(); }

  etcd::Txn message;
};

// The first key after all those that start with `folder` and a slash.
std::string EndOf(const std::string& folder) { return folder + '0'; }

std::string Encode(const EtcdLog::Point& point) {
  std::string out;
  for (const uint64_t number : {point.index, point.hash, point.bytes}) PutVarint(out, number);
  return out;
}

EtcdLog::Point ReadPoint(ByteReader& in) { return {in.Varint(), in.Varint(), in.Varint()}; }

std::string EncodeNumber(uint64_t number) {
  std::string out;
  PutVarint(out, number);
  return out;
}

std::string EncodeWriteOutcome(const absl::StatusOr<Index>& outcome) {
  if (outcome.ok()) return EncodeNumber(*outcome);
  return EncodeNumber(0) + EncodeNumber(outcome.status().raw_code()) + Message(outcome.status());
}

absl::StatusOr<Index> ReadWriteOutcome(ByteReader& in) {
  const Index index = in.Varint();
  if (index != 0) return index;
  const bool limit = in.Varint() == static_cast<uint64_t>(absl::StatusCode::kInvalidArgument);
  const absl::string_view reason = AbslView(in.Rest());
  return limit ? absl::InvalidArgumentError(reason) : absl::AbortedError(reason);
}

}  // namespace

absl::StatusOr<std::unique_ptr<EtcdLog>> EtcdLog::Open(const EtcdOptions& options) {
  QS_ASSIGN_OR_RETURN(std::unique_ptr<EtcdClient> etcd, EtcdClient::Open(options));
  return std::unique_ptr<EtcdLog>(new EtcdLog(std::move(etcd), options));
}

EtcdLog::EtcdLog(std::unique_ptr<EtcdClient> etcd, const EtcdOptions& options)
    : etcd_(std::move(etcd)), prefix_(options.prefix) {}

EtcdLog::~EtcdLog() = default;

template <typename... Numbers>
std::string EtcdLog::Key(std::string_view kind, Numbers... numbers) const {
  return (fmt::format("{}:{}", prefix_, kind) + ... + fmt::format("/{:016x}", numbers));
}

absl::StatusOr<EtcdLog::State> EtcdLog::Read(const std::vector<RequestId>& request_ids,
                                             uint64_t writer) {
  enum Answer { kLineage, kHead, kTrimmed, kBehind, kDeposed, kQueue, kRoots, kOutcomes };
  Txn txn;
  if (writer != 0) txn.Put(Key("turn", writer), EncodeNumber(writer));
  const int first = txn.message.operations_size();
  for (const char* kind : {"lineage", "head", "trimmed", "behind", "deposed"}) txn.Get(Key(kind));
  for (const char* kind : {"turn", "root"}) txn.Get(Key(kind), EndOf(Key(kind)));
  for (const RequestId& request_id : request_ids)
    txn.Get(Key("receipt", request_id.after, request_id.nonce));
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn.message));
  if (reply.answers_size() != txn.message.operations_size()) {
    return absl::DataLossError("etcd sent the wrong number of answers");
  }

  State state;
  std::map<int64_t, QueuedWriter> queue;
  for (int answer = 0; first + answer < reply.answers_size(); ++answer) {
    for (const etcd::KeyValue& found : reply.answers(first + answer).found().keys()) {
      ByteReader in(found.value());
      if (answer == kLineage) {
        QS_ASSIGN_OR_RETURN(state.lineage, Lineage::Decode(in.Rest()));
      } else if (answer == kHead) {
        state.head = ReadPoint(in);
        state.head_revision = found.mod_revision();
      } else if (answer == kTrimmed) {
        state.trimmed = ReadPoint(in);
        state.oldest_request = in.Varint();
        state.trimmed_revision = found.mod_revision();
      } else if (answer == kBehind) {
        state.behind = true;
      } else if (answer == kDeposed) {
        state.deposed_by = in.Varint();
      } else if (answer == kQueue) {
        queue[found.create_revision()] = {in.Varint(), found.mod_revision()};
      } else if (answer == kRoots) {
        state.roots.push_back(
            {in.Varint(), ReadPoint(in), std::string(in.Bytes()), std::string(in.Bytes())});
      } else {
        state.outcomes[request_ids[answer - kOutcomes]] = ReadWriteOutcome(in);
      }
      if (!in.finished()) return absl::DataLossError("etcd holds a damaged " + Quote(found.key()));
    }
  }
  if (state.lineage &&
      (state.lineage->epochs.empty() || state.head_revision == 0 || state.trimmed_revision == 0)) {
    return absl::DataLossError("etcd has lost some of the keys under " + Quote(prefix_));
  }
  for (const auto& [created, waiting] : queue) state.writer_queue.push_back(waiting);
  std::sort(state.roots.begin(), state.roots.end(),
            [](const Root& a, const Root& b) { return a.held.bytes > b.held.bytes; });
  return state;
}

absl::StatusOr<std::string> EtcdLog::ReadLog(const State& state, Index after) {
  absl::StatusOr<std::string> entries = ReadRounds(state, after);
  if (!absl::IsOutOfRange(entries.status()) || after <= state.trimmed.index) return entries;
  // A large round takes several commits, and a root may have stopped between two of them.
  for (Index passed = state.trimmed.index;;) {
    QS_ASSIGN_OR_RETURN(const std::string rounds, ReadRounds(state, passed));
    for (ByteReader in(rounds); !in.empty(); in.Bytes(), ++passed) {
      if (passed == after) return std::string(in.Rest());
    }
  }
}

absl::StatusOr<std::string> EtcdLog::ReadRounds(const State& state, Index after) {
  constexpr int kPiecesPerCall = 32;
  // Whatever the limit, etcd walks every key of the range.
  constexpr Index kIndexesPerCall = 4096;
  // Beyond the head lie only the pieces of rounds that have not committed.
  const std::string end = Key("log", std::min(state.head.index, after + kIndexesPerCall) + 1);
  std::string entries;
  ChunkAssembler assembler;
  for (std::string next = Key("log", after + 1, 0); entries.empty();) {
    Txn txn;
    etcd::Range& range = txn.Get(next, end);
    range.set_limit(kPiecesPerCall);
    range.set_serializable(true);
    QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply,
                        etcd_->Run(txn.message, EtcdClient::kCallTimeout + kTimePerMebibyte));
    if (reply.header().revision() < state.head_revision || reply.answers().empty()) {
      return absl::UnavailableError("an etcd member is behind the others");
    }
    const auto& pieces = reply.answers(0).found().keys();
    // Trimming takes whole rounds from the start, so a round is either complete or gone.
    if (pieces.empty() || !pieces[0].key().starts_with(Key("log", after + 1))) {
      return absl::OutOfRangeError(fmt::format("etcd no longer holds index {}", after + 1));
    }
    for (const etcd::KeyValue& found : pieces) {
      v1::Piece piece;
      if (!piece.ParseFromString(found.value())) {
        return absl::DataLossError("etcd holds a damaged " + Quote(found.key()));
      }
      QS_ASSIGN_OR_RETURN(const std::optional<std::string> round, assembler.Add(piece));
      if (round) entries += *round;
      next = found.key() + '\0';
      if (entries.size() >= kChunkBytes) break;
    }
  }
  return entries;
}

bool EtcdLog::AwaitRound(Deadline deadline) { return etcd_->AwaitChange(Key("head"), deadline); }

absl::Status EtcdLog::Announce(const Lineage& lineage, const Point& head) {
  const std::string key = Key("founder", Hash(lineage.Encode() + Encode(head)));
  return Txn().If(Key("lineage"), 0).Put(key, "").RunOn(*etcd_);
}

absl::StatusOr<bool> EtcdLog::IsAnnounced(const Lineage& lineage, const Point& head) {
  Txn txn;
  txn.Get(Key("founder", Hash(lineage.Encode() + Encode(head))));
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn.message));
  return !reply.answers().empty() && !reply.answers(0).found().keys().empty();
}

absl::Status EtcdLog::CreateLog(const Lineage& lineage, const Point& head) {
  Txn txn;
  txn.If(Key("lineage"), 0);
  for (const char* kind : {"founder", "log", "receipt", "root"}) {
    txn.Erase(Key(kind), EndOf(Key(kind)));
  }
  for (const char* kind : {"behind", "deposed"}) txn.Erase(Key(kind));
  txn.Put(Key("lineage"), lineage.Encode());
  txn.Put(Key("head"), Encode(head));
  txn.Put(Key("trimmed"), Encode(head) + EncodeNumber(head.logical_time()));
  return txn.RunOn(*etcd_);
}

// Every request rewrites the head, though only the last moves it. So two roots cannot mix their
// pieces, and a request that was given up for lost fails once any later one has arrived.
absl::StatusOr<bool> EtcdLog::Append(const State& state, std::string_view entries, Index index,
                                     uint64_t hash, const WriteOutcomes& recorded,
                                     uint64_t writer) {
  QS_DCHECK(index >= state.head.index);
  const Index first = state.head.index + 1;
  const Chunk chunk(entries);
  int64_t head_revision = state.head_revision;
  for (size_t offset = 0, pieces = 0;;) {
    Txn txn;
    txn.If(Key("head"), head_revision).If(Key("deposed"), 0).IfSameLog(Key("lineage"), state);
    const size_t start = offset;
    while (offset < chunk.size() && offset - start < kRequestBytes) {
      v1::Piece piece;
      offset = chunk.CutPiece(offset, piece);
      txn.Put(Key("log", first, pieces++), piece.SerializeAsString());
    }
    const bool last = offset == chunk.size();
    const Point end{index, hash, state.head.bytes + chunk.size() + kRoundOverheadBytes};
    txn.Put(Key("head"), Encode(last ? end : state.head));
    if (last) {
      txn.Erase(Key("log", first, pieces), EndOf(Key("log")));  // Pieces of earlier attempts.
      txn.Erase(Key("turn", writer));
      for (const auto& [request_id, outcome] : recorded) {
        txn.Put(Key("receipt", request_id.after, request_id.nonce), EncodeWriteOutcome(outcome));
      }
    }
    const absl::Duration timeout =
        EtcdClient::kCallTimeout + kTimePerMebibyte * (offset - start) / (1 << 20);
    QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn.message, timeout));
    if (last || !reply.succeeded()) return reply.succeeded();
    head_revision = reply.header().revision();
  }
}

absl::Status EtcdLog::RenewQueueEntry(uint64_t id) {
  const std::string key = Key("turn", id);
  return Txn().If(key, 0, etcd::Compare::GREATER).Put(key, EncodeNumber(id)).RunOn(*etcd_);
}

absl::Status EtcdLog::LeaveQueue(uint64_t id) { return Txn().Erase(Key("turn", id)).RunOn(*etcd_); }

absl::Status EtcdLog::Report(const State& state, const Root& root) {
  std::string value = EncodeNumber(root.name) + Encode(root.held);
  PutBytes(value, root.address);
  PutBytes(value, root.database);
  return Txn().IfSameLog(Key("lineage"), state).Put(Key("root", root.name), value).RunOn(*etcd_);
}

absl::Status EtcdLog::Withdraw(uint64_t name) {
  return Txn().Erase(Key("root", name)).RunOn(*etcd_);
}

absl::StatusOr<int64_t> EtcdLog::Trim(const State& state, const Point& point,
                                      uint64_t oldest_request) {
  constexpr int kMaxOperations = 100;  // etcd takes 128.
  QS_DCHECK(point.bytes >= state.trimmed.bytes);
  Txn txn;
  txn.If(Key("trimmed"), state.trimmed_revision).IfSameLog(Key("lineage"), state);
  txn.Put(Key("trimmed"), Encode(point) + EncodeNumber(oldest_request));
  txn.Erase(Key("log"), Key("log", point.index + 1));
  txn.Erase(Key("receipt"), Key("receipt", oldest_request));
  for (const Root& root : state.roots) {
    if (root.held.bytes < point.bytes && txn.message.operations_size() < kMaxOperations) {
      txn.Erase(Key("root", root.name));
    }
  }
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn.message));
  return reply.succeeded() ? reply.header().revision() : 0;
}

absl::Status EtcdLog::MarkBehind(const State& state) {
  Txn txn;
  txn.If(Key("head"), state.head_revision).IfSameLog(Key("lineage"), state);
  return txn.Put(Key("behind"), "").RunOn(*etcd_);
}

absl::Status EtcdLog::MarkDeposed(const State& state, uint64_t generation) {
  const std::string value = EncodeNumber(generation);
  return Txn().IfSameLog(Key("lineage"), state).Put(Key("deposed"), value).RunOn(*etcd_);
}

}  // namespace qs::internal
