#include "lib/ext/etcd/etcd_log.h"

#include <algorithm>
#include <utility>

#include "lib/ext/etcd/etcd_client.h"
#include "lib/replication/chunk.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

// etcd drops what is sent to it during an election, so a call is better repeated than waited for.
constexpr absl::Duration kCallTimeout = absl::Seconds(1);
constexpr absl::Duration kTimePerMebibyte = absl::Seconds(4);
// With one more piece and a round's receipts, still below etcd's 1.5 MiB.
constexpr size_t kRequestBytes = size_t{768} << 10;
constexpr uint64_t kRoundOverheadBytes = 256;

// The pieces of etcd's transactions. An empty `end` means one key.
etcd::Range& Get(etcd::Txn& txn, std::string key, std::string end = "") {
  etcd::Range& range = *txn.add_operations()->mutable_get();
  range.set_key(std::move(key));
  range.set_end(std::move(end));
  return range;
}

void Put(etcd::Txn& txn, std::string key, std::string value) {
  etcd::Put& put = *txn.add_operations()->mutable_put();
  put.set_key(std::move(key));
  put.set_value(std::move(value));
}

void Erase(etcd::Txn& txn, std::string key, std::string end = "") {
  etcd::Range& range = *txn.add_operations()->mutable_erase();
  range.set_key(std::move(key));
  range.set_end(std::move(end));
}

etcd::Txn If(std::string key, int64_t mod_revision,
             etcd::Compare::Relation relation = etcd::Compare::EQUAL) {
  etcd::Txn txn;
  etcd::Compare& condition = *txn.add_conditions();
  condition.set_relation(relation);
  condition.set_target(etcd::Compare::MOD_REVISION);
  condition.set_key(std::move(key));
  condition.set_mod_revision(mod_revision);
  return txn;
}

// The member that takes a call may be of another cluster than the one that gave `state`.
void RequireSameLog(etcd::Txn& txn, std::string lineage_key, const EtcdLog::State& state) {
  etcd::Compare& condition = *txn.add_conditions();
  condition.set_target(etcd::Compare::VALUE);
  condition.set_key(std::move(lineage_key));
  condition.set_value(state.lineage->Encode());
}

// Follows every key that starts with `folder` and a slash.
std::string EndOf(const std::string& folder) { return folder + '0'; }

std::string Encode(const EtcdLog::Point& point) {
  std::string out;
  for (const uint64_t number : {point.index, point.hash, point.bytes}) PutVarint(out, number);
  return out;
}

EtcdLog::Point ReadPoint(ByteReader& in) { return {in.Varint(), in.Varint(), in.Varint()}; }

std::string EncodeTrimmed(const EtcdLog::Point& point, uint64_t oldest_ticket) {
  std::string out = Encode(point);
  PutVarint(out, oldest_ticket);
  return out;
}

std::string EncodeNumber(uint64_t number) {
  std::string out;
  PutVarint(out, number);
  return out;
}

std::string EncodeWriteOutcome(const absl::StatusOr<Index>& outcome) {
  std::string out;
  PutVarint(out, outcome.value_or(0));
  if (!outcome.ok()) PutVarint(out, static_cast<uint64_t>(outcome.status().code()));
  return out + Message(outcome.status());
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

absl::StatusOr<EtcdLog::State> EtcdLog::Read(const std::vector<Ticket>& tickets, uint64_t turn) {
  enum Answer { kLineage, kHead, kTrimmed, kBehind, kDeposed, kTurns, kRoots, kOutcomes };
  etcd::Txn txn;
  if (turn != 0) Put(txn, Key("turn", turn), EncodeNumber(turn));
  const int first = txn.operations_size();
  for (const char* kind : {"lineage", "head", "trimmed", "behind", "deposed"}) Get(txn, Key(kind));
  for (const char* kind : {"turn", "root"}) Get(txn, Key(kind), EndOf(Key(kind)));
  for (const Ticket& ticket : tickets) Get(txn, Key("receipt", ticket.after, ticket.nonce));
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn, kCallTimeout));
  if (reply.answers_size() != txn.operations_size()) {
    return absl::DataLossError("etcd sent the wrong number of answers");
  }

  State state;
  std::map<int64_t, Turn> turns;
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
        state.oldest_ticket = in.Varint();
        state.trimmed_revision = found.mod_revision();
      } else if (answer == kBehind) {
        state.behind = true;
      } else if (answer == kDeposed) {
        state.deposed_by = in.Varint();
      } else if (answer == kTurns) {
        turns[found.create_revision()] = {in.Varint(), found.mod_revision()};
      } else if (answer == kRoots) {
        state.roots.push_back(
            {in.Varint(), ReadPoint(in), std::string(in.Bytes()), std::string(in.Bytes())});
      } else {
        state.outcome_records[tickets[answer - kOutcomes]] = ReadWriteOutcome(in);
      }
      if (!in.finished()) return absl::DataLossError("etcd holds a damaged " + Quote(found.key()));
    }
  }
  if (state.lineage &&
      (state.lineage->epochs.empty() || state.head_revision == 0 || state.trimmed_revision == 0)) {
    return absl::DataLossError("etcd has lost some of the keys under " + Quote(prefix_));
  }
  for (const auto& [created, waiting] : turns) state.turns.push_back(waiting);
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
    etcd::Txn txn;
    etcd::Range& range = Get(txn, next, end);
    range.set_limit(kPiecesPerCall);
    range.set_serializable(true);
    QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply,
                        etcd_->Run(txn, kCallTimeout + kTimePerMebibyte));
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
  etcd::Txn txn = If(Key("lineage"), 0);
  Put(txn, Key("founder", Hash(lineage.Encode() + Encode(head))), "");
  return etcd_->Run(txn, kCallTimeout).status();
}

absl::StatusOr<bool> EtcdLog::IsAnnounced(const Lineage& lineage, const Point& head) {
  const std::string key = Key("founder", Hash(lineage.Encode() + Encode(head)));
  etcd::Txn txn;
  Get(txn, key);
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn, kCallTimeout));
  return !reply.answers().empty() && !reply.answers(0).found().keys().empty();
}

absl::Status EtcdLog::Found(const Lineage& lineage, const Point& head) {
  etcd::Txn txn = If(Key("lineage"), 0);
  for (const char* kind : {"founder", "log", "receipt", "root"}) {
    Erase(txn, Key(kind), EndOf(Key(kind)));
  }
  for (const char* kind : {"behind", "deposed"}) Erase(txn, Key(kind));
  Put(txn, Key("lineage"), lineage.Encode());
  Put(txn, Key("head"), Encode(head));
  Put(txn, Key("trimmed"), EncodeTrimmed(head, head.date()));
  return etcd_->Run(txn, kCallTimeout).status();
}

// Every request rewrites the head, though only the last moves it. So two roots cannot mix their
// pieces, and a request that was given up for lost fails once any later one has arrived.
absl::StatusOr<bool> EtcdLog::Append(const State& state, std::string_view entries, Index index,
                                     uint64_t hash, const WriteOutcomes& outcome_records,
                                     uint64_t turn) {
  const Index first = state.head.index + 1;
  const Chunk chunk(entries);
  int64_t head_revision = state.head_revision;
  for (size_t offset = 0, pieces = 0;;) {
    etcd::Txn txn = If(Key("head"), head_revision);
    txn.MergeFrom(If(Key("deposed"), 0));
    RequireSameLog(txn, Key("lineage"), state);
    const size_t start = offset;
    while (offset < chunk.size() && offset - start < kRequestBytes) {
      v1::Piece piece;
      offset = chunk.CutPiece(offset, piece);
      Put(txn, Key("log", first, pieces++), piece.SerializeAsString());
    }
    const bool last = offset == chunk.size();
    const Point end{index, hash, state.head.bytes + chunk.size() + kRoundOverheadBytes};
    Put(txn, Key("head"), Encode(last ? end : state.head));
    if (last) {
      Erase(txn, Key("log", first, pieces), EndOf(Key("log")));  // What a longer attempt left.
      Erase(txn, Key("turn", turn));
      for (const auto& [ticket, outcome] : outcome_records) {
        Put(txn, Key("receipt", ticket.after, ticket.nonce), EncodeWriteOutcome(outcome));
      }
    }
    const absl::Duration timeout = kCallTimeout + kTimePerMebibyte * (offset - start) / (1 << 20);
    QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn, timeout));
    if (last || !reply.succeeded()) return reply.succeeded();
    head_revision = reply.header().revision();
  }
}

absl::Status EtcdLog::RenewTurn(uint64_t id) {
  etcd::Txn txn = If(Key("turn", id), 0, etcd::Compare::GREATER);
  Put(txn, Key("turn", id), EncodeNumber(id));
  return etcd_->Run(txn, kCallTimeout).status();
}

absl::Status EtcdLog::EndTurn(uint64_t id) {
  etcd::Txn txn;
  Erase(txn, Key("turn", id));
  return etcd_->Run(txn, kCallTimeout).status();
}

absl::Status EtcdLog::Report(const State& state, const Root& root) {
  std::string value;
  PutVarint(value, root.name);
  value += Encode(root.held);
  PutBytes(value, root.address);
  PutBytes(value, root.database);
  etcd::Txn txn;
  RequireSameLog(txn, Key("lineage"), state);
  Put(txn, Key("root", root.name), std::move(value));
  return etcd_->Run(txn, kCallTimeout).status();
}

absl::Status EtcdLog::Withdraw(uint64_t name) {
  etcd::Txn txn;
  Erase(txn, Key("root", name));
  return etcd_->Run(txn, kCallTimeout).status();
}

absl::StatusOr<int64_t> EtcdLog::Trim(const State& state, const Point& point,
                                      uint64_t oldest_ticket) {
  constexpr int kMaxOperations = 100;  // etcd takes 128.
  etcd::Txn txn = If(Key("trimmed"), state.trimmed_revision);
  RequireSameLog(txn, Key("lineage"), state);
  Put(txn, Key("trimmed"), EncodeTrimmed(point, oldest_ticket));
  Erase(txn, Key("log"), Key("log", point.index + 1));
  Erase(txn, Key("receipt"), Key("receipt", oldest_ticket));
  for (const Root& root : state.roots) {
    if (root.held.bytes < point.bytes && txn.operations_size() < kMaxOperations) {
      Erase(txn, Key("root", root.name));
    }
  }
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, etcd_->Run(txn, kCallTimeout));
  return reply.succeeded() ? reply.header().revision() : 0;
}

absl::Status EtcdLog::MarkBehind(const State& state) {
  etcd::Txn txn = If(Key("head"), state.head_revision);
  RequireSameLog(txn, Key("lineage"), state);
  Put(txn, Key("behind"), "");
  return etcd_->Run(txn, kCallTimeout).status();
}

absl::Status EtcdLog::MarkDeposed(const State& state, uint64_t generation) {
  etcd::Txn txn;
  RequireSameLog(txn, Key("lineage"), state);
  Put(txn, Key("deposed"), EncodeNumber(generation));
  return etcd_->Run(txn, kCallTimeout).status();
}

}  // namespace qs::internal
