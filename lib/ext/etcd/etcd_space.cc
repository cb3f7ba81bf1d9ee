#include "lib/ext/etcd/etcd_space.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "lib/ext/etcd/etcd_log.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using Member = EtcdClient::Member;

constexpr absl::Duration kMeasurePeriod = absl::Seconds(15);
constexpr absl::Duration kRetryPause = absl::Seconds(1);
// The pause after another program was found. It is long, because a check makes etcd walk all its
// keys, and because that program may only be idle for a moment.
constexpr absl::Duration kSharedPause = absl::Minutes(10);
// After this many failures the operator is warned: etcd may have too many keys to walk in time.
constexpr int kMaxFailures = 10;

// 0 if the text lacks it.
uint64_t Gauge(std::string_view metrics, std::string_view name) {
  const size_t at = metrics.find(fmt::format("\n{} ", name));
  if (at == std::string_view::npos) return 0;
  metrics.remove_prefix(at + name.size() + 2);
  double value = 0;
  const bool valid = absl::SimpleAtod(AbslView(metrics.substr(0, metrics.find('\n'))), &value);
  return valid && value > 0 && value < 0x1p63 ? static_cast<uint64_t>(value) : 0;
}

// Asks for the first key from `key` up to `end`, as of `revision`.
void Peek(etcd::Txn& txn, std::string key, std::string end, int64_t revision) {
  etcd::Range& range =
      SetRange(*txn.add_operations()->mutable_get(), std::move(key), std::move(end));
  range.set_limit(1);
  range.set_revision(revision);
  range.set_keys_only(true);
}

// Null if that operation found none.
const etcd::KeyValue* CreateLog(const etcd::TxnReply& reply, int answer) {
  if (answer >= reply.answers_size() || reply.answers(answer).found().keys().empty())
    return nullptr;
  return &reply.answers(answer).found().keys(0);
}

absl::Status Shared(const std::string& key) {
  return absl::FailedPreconditionError("another program uses it, with keys such as " + Quote(key));
}

// Checks that `first` is the first key of a log, and that nothing else has that log's prefix.
// Returns where the keys after them begin.
absl::StatusOr<std::string> SkipLog(const Member& member, const std::string& first,
                                    int64_t revision) {
  const size_t colon = first.find(':');
  if (colon == std::string::npos) return Shared(first);
  const std::string prefix = first.substr(0, colon + 1);
  const auto end_of = [](std::string folder) {
    ++folder.back();
    return folder;
  };
  etcd::Txn txn;
  SetRange(*txn.add_operations()->mutable_get(), prefix + "lineage", "").set_revision(revision);
  std::string gap = prefix;
  for (const std::string_view kind : EtcdLog::kKinds) {
    const std::string key = prefix + std::string(kind);
    Peek(txn, gap, key, revision);
    gap = key.ends_with('/') ? end_of(key) : key + '\0';
  }
  Peek(txn, gap, end_of(prefix), revision);
  QS_ASSIGN_OR_RETURN(const etcd::TxnReply reply, EtcdClient::RunOn(member, txn));

  const etcd::KeyValue* const lineage = CreateLog(reply, 0);
  const bool is_log = lineage != nullptr ? Lineage::Decode(lineage->value()).ok()
                                         : first.starts_with(prefix + "founder/");
  if (!is_log) return Shared(first);
  for (int answer = 1; answer < txn.operations_size(); ++answer) {
    if (const etcd::KeyValue* const other = CreateLog(reply, answer)) return Shared(other->key());
  }
  return end_of(prefix);
}

// Checks that etcd held only the logs of qs at `revision`, or with 0 that it does now.
absl::Status CheckAlone(const Member& member, int64_t revision) {
  const std::string unbounded(1, '\0');
  for (std::string next = unbounded;;) {
    etcd::Txn txn;
    Peek(txn, next, unbounded, revision);
    const absl::StatusOr<etcd::TxnReply> reply = EtcdClient::RunOn(member, txn);
    if (absl::IsPermissionDenied(reply.status())) {
      return absl::PermissionDeniedError("this root's user may not see whether others use it");
    }
    QS_RETURN_IF_ERROR(reply.status());
    const etcd::KeyValue* const first = CreateLog(*reply, 0);
    if (first == nullptr) {
      return next == unbounded ? absl::UnavailableError("the member holds no log")
                               : absl::OkStatus();
    }
    QS_ASSIGN_OR_RETURN(next, SkipLog(member, first->key(), revision));
  }
}

bool IsKeyOfALog(std::string_view key) {
  const size_t colon = key.find(':');
  if (colon == std::string_view::npos) return false;
  key.remove_prefix(colon + 1);
  return std::ranges::any_of(EtcdLog::kKinds, [key](std::string_view kind) {
    return kind.ends_with('/') ? key.starts_with(kind) : key == kind;
  });
}

}  // namespace

void EtcdSpace::Maintain() {
  const absl::Duration now = core_.runtime().Uptime();
  if (now >= measure_at_) {
    measure_at_ = now + kMeasurePeriod;
    Measure();
  }
  if (!compact_ || now < check_at_) return;

  const absl::Status status = CompactIfAlone();
  if (status.ok() || absl::IsCancelled(status)) return;
  deletions_.reset();
  const bool lasting = absl::IsFailedPrecondition(status) || absl::IsPermissionDenied(status);
  if (lasting) settled_ = checked_;
  if (!lasting && ++failures_ < kMaxFailures) {
    check_at_ = now + kRetryPause;
    return;
  }
  // After an outage, etcd would fill up during the longer pause.
  check_at_ = now + (lasting ? kSharedPause : kMeasurePeriod);
  if (std::exchange(warned_, true)) return;
  core_.Log(LogLevel::kWarning,
            fmt::format("not compacting etcd: {}. Unless something else compacts it, it fills up "
                        "and refuses writes: run it with --auto-compaction-retention=5m, and set "
                        "etcd-keep-history (EtcdOptions::compact = false) to end this warning",
                        Message(status)));
}

absl::Status EtcdSpace::CompactIfAlone() {
  // One member takes all the calls, since the next may be of another cluster.
  QS_ASSIGN_OR_RETURN(const Member member, etcd_.Choose(Deadline::Now()));
  if (std::exchange(watched_, member.address()) != member.address()) {
    deletions_.reset();
    checked_ = settled_ = 0;
  }
  if (deletions_ == nullptr) {
    QS_RETURN_IF_ERROR(CheckAlone(member, 0));
    etcd::Watch request;
    request.mutable_create()->set_key(std::string(1, '\0'));
    request.mutable_create()->set_end(std::string(1, '\0'));
    request.mutable_create()->set_start_revision(checked_ + 1);
    request.mutable_create()->add_filters(etcd::Watch::NO_PUTS);
    deletions_ = EtcdClient::Watch(member, request);
  }
  QS_RETURN_IF_ERROR(CheckDeletions());
  if (trimmed_ <= settled_ || checked_ < trimmed_) return absl::OkStatus();

  absl::Status status = CheckAlone(member, checked_);
  if (status.ok()) status = EtcdClient::Compact(member, checked_);
  if (absl::IsPermissionDenied(status)) {
    return absl::PermissionDeniedError("this root's user lacks the role root");
  }
  // OutOfRange says that another root has compacted this far already.
  if (!absl::IsOutOfRange(status)) QS_RETURN_IF_ERROR(status);
  settled_ = checked_;
  failures_ = 0;
  if (std::exchange(warned_, false)) core_.Log(LogLevel::kInfo, "compacting etcd again");
  return absl::OkStatus();
}

absl::Status EtcdSpace::CheckDeletions() {
  using Outcome = EtcdClient::WatchStream::Outcome;
  for (etcd::WatchReply reply;;) {
    QS_ASSIGN_OR_RETURN(const Outcome outcome, deletions_->Read(reply, Deadline::Now()));
    if (outcome == Outcome::kTimeout) return absl::OkStatus();
    if (outcome == Outcome::kEnd || reply.cancelled()) {
      // What has been compacted already needs no check, so the next watch starts there.
      checked_ = std::max(checked_, reply.compacted_revision() - 1);
      return absl::UnavailableError("it has ended the watch for other programs' keys");
    }
    for (const etcd::WatchReply::Event& event : reply.events()) {
      checked_ = event.changed().mod_revision();
      if (IsKeyOfALog(event.changed().key())) continue;
      // Compaction resumes if that program then does nothing throughout the pause.
      checked_ = std::max(checked_, reply.header().revision());
      return Shared(event.changed().key());
    }
  }
}

void EtcdSpace::Measure() {
  const absl::StatusOr<Member> member = etcd_.Choose(Deadline::Now());
  if (!member.ok()) return;
  const absl::StatusOr<etcd::MemberStatus> reply = EtcdClient::StatusOf(*member);
  if (!reply.ok() && !absl::IsPermissionDenied(reply.status())) return;
  const etcd::MemberStatus status = reply.value_or(etcd::MemberStatus());
  auto used = static_cast<uint64_t>(std::max<int64_t>(status.used_bytes(), 0));
  auto quota = static_cast<uint64_t>(std::max<int64_t>(status.quota_bytes(), 0));
  // Before 3.6 the status lacks the quota, and etcd may deny the status to a user.
  if (quota == 0) {
    const std::string metrics = etcd_.MetricsOf(*member).value_or("");
    quota = Gauge(metrics, "etcd_server_quota_backend_bytes");
    if (used == 0) used = Gauge(metrics, "etcd_mvcc_db_total_size_in_bytes");
  }
  // A failed measurement keeps the old figures, so that it does not end an alert.
  if (used != 0) used_bytes_ = used;
  if (quota != 0) quota_bytes_ = quota;
}

void EtcdSpace::Report(NodeStats& stats) const {
  stats.etcd_used_bytes = used_bytes_;
  stats.etcd_quota_bytes = quota_bytes_;
}

}  // namespace qs::internal
