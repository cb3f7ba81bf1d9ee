#include "lib/rpc/client/remote_node.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "lib/rpc/client/remote_scan.h"
#include "lib/rpc/messages.h"

namespace qs::internal {
namespace {

class RemoteSnapshot final : public SnapshotSource {
 public:
  RemoteSnapshot(std::shared_ptr<RemoteNode> node,
                 std::unique_ptr<ReplyStream<v1::OpenSnapshotReply>> call,
                 const v1::OpenSnapshotReply& reply)
      : node_(std::move(node)),
        call_(std::move(call)),
        id_(reply.snapshot()),
        index_(reply.index()) {}

  Index index() const override { return index_; }

  absl::StatusOr<StoredItems> MultiGet(const std::vector<std::string>& keys,
                                       const ReadOptions& options) override {
    return node_->MultiGet(keys, options, id_);
  }

  absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options) override {
    return node_->Scan(options, id_);
  }

 private:
  const std::shared_ptr<RemoteNode> node_;
  const std::unique_ptr<ReplyStream<v1::OpenSnapshotReply>> call_;  // Keeps the snapshot alive.
  const uint64_t id_;
  const Index index_;
};

class RemoteWatch final : public EventSource {
 public:
  RemoteWatch(PickNode pick, WatchOptions options)
      : pick_(std::move(pick)), options_(std::move(options)), cursor_(options_.after) {}

  absl::StatusOr<StoredEvent> Next(Deadline deadline) override {
    absl::flat_hash_set<std::string> failed;  // Each server gets one chance in a call.
    while (true) {
      absl::Status subscribed;
      if (events_ == nullptr) {
        // A new call starts the contents over, perhaps at another index.
        if (std::exchange(within_contents_, false)) return StoredEvent{WatchEvent::Kind::kReset};
        subscribed = Subscribe(deadline);
      }
      absl::StatusOr<std::optional<v1::WatchEvent>> event =
          subscribed.ok() ? node_->Receive(*events_, deadline) : subscribed;
      if (event.ok() && event->has_value()) {
        if (std::optional<StoredEvent> stored = Accept(**event)) return *std::move(stored);
        continue;
      }
      if (absl::IsDeadlineExceeded(event.status()) && deadline.passed()) {
        return absl::DeadlineExceededError("no change within the timeout");
      }
      events_.reset();
      const bool try_another = subscribed.ok() && node_->one_of_several() &&
                               IsServerFault(event.status()) &&
                               failed.insert(node_->address()).second;
      if (!event.ok() && !try_another && !absl::IsUnavailable(event.status()) &&
          !absl::IsDeadlineExceeded(subscribed)) {
        return event.status();
      }
      if (!RemoteNode::PauseBeforeRetry(deadline)) {
        return absl::DeadlineExceededError("the watch is cut off: " + Message(event.status()));
      }
    }
  }

  std::optional<Cursor> cursor() const override { return cursor_; }

 private:
  absl::Status Subscribe(Deadline deadline) {
    QS_ASSIGN_OR_RETURN(node_, pick_(deadline));
    v1::WatchRequest request;
    request.set_prefix(options_.prefix);
    request.set_keys_only(options_.keys_only);
    request.set_accept_zstd(true);
    if (cursor_) ToMessage(*cursor_, *request.mutable_after());
    events_ = node_->Stream(&RemoteNode::Stub::AsyncWatch, request, deadline);
    return absl::OkStatus();
  }

  std::optional<StoredEvent> Accept(v1::WatchEvent& event) {
    cursor_ = event.has_cursor() ? std::optional(FromMessage(event.cursor())) : std::nullopt;
    const std::optional<WatchEvent::Kind> kind = FromMessage(event.kind());
    if (!kind) return std::nullopt;
    within_contents_ = kind == WatchEvent::Kind::kContents;
    if (cursor_) node_->NoteIndex(cursor_->index);
    return StoredEvent{*kind, FromMessage(*event.mutable_changes()), cursor_.value_or(Cursor())};
  }

  const PickNode pick_;
  const WatchOptions options_;
  std::shared_ptr<RemoteNode> node_;
  std::optional<Cursor> cursor_;
  bool within_contents_ = false;
  std::unique_ptr<ReplyStream<v1::WatchEvent>> events_;
};

}  // namespace

bool IsServerFull(const absl::Status& status) {
  // A write that met a full disk has the same code, and may have committed. Only gRPC's own message
  // tells the two apart.
  return absl::IsResourceExhausted(status) && status.message() == "Server Threadpool Exhausted";
}

bool IsServerFault(const absl::Status& status) {
  // Every server would refuse an answer that is too large, each after reading a gigabyte of it.
  if (absl::StrContains(status.message(), "1 GiB; ask for")) return false;
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsDataLoss(status) || absl::IsInternal(status) || absl::IsResourceExhausted(status);
}

void RemoteNode::SendProgress(grpc::ClientContext& context, Floor floor) const {
  if (!one_of_several_) return;
  context.AddMetadata(Reached::kKey, (floor == kAnyIndex ? Reached() : progress_->get()).Encode());
}

void RemoteNode::NoteProgress(const grpc::ClientContext& context) {
  if (!one_of_several_) return;
  if (const std::optional<Reached> shown = Reached::Find(context.GetServerTrailingMetadata())) {
    generation_ = shown->generation;
    progress_->Note(*shown);
  }
}

bool RemoteNode::PauseBeforeRetry(Deadline deadline) {
  absl::SleepFor(std::min(deadline.remaining(), absl::Milliseconds(50)));
  return !deadline.passed();
}

absl::StatusOr<StoredItems> RemoteNode::MultiGet(const std::vector<std::string>& keys,
                                                 const ReadOptions& options, uint64_t snapshot) {
  v1::MultiGetRequest request;
  for (const std::string& key : keys) request.add_keys(key);
  ToMessage(options, *request.mutable_options());
  request.set_snapshot(snapshot);
  QS_ASSIGN_OR_RETURN(v1::Page page, Call(&Stub::MultiGet, request, options.timeout,
                                          snapshot == 0 ? kNoGoingBack : kAnyIndex));
  if (static_cast<size_t>(page.items_size()) != keys.size()) {
    return absl::DataLossError("the server sent the wrong number of answers");
  }
  NoteIndex(page.index());
  return StoredItems{FromMessage(*page.mutable_items()), page.index()};
}

absl::StatusOr<std::unique_ptr<ItemSource>> RemoteNode::Scan(const ScanOptions& options,
                                                             uint64_t snapshot) {
  QS_ASSIGN_OR_RETURN(auto scan, OpenRemoteScan(shared_from_this(), options, snapshot));
  NoteIndex(scan->index());
  return scan;
}

absl::StatusOr<std::unique_ptr<SnapshotSource>> RemoteNode::OpenSnapshot(
    const ReadOptions& options) {
  v1::OpenSnapshotRequest request;
  ToMessage(options, *request.mutable_options());
  const Deadline deadline = Deadline::After(options.timeout);
  auto call = Stream(&Stub::AsyncOpenSnapshot, request, deadline);
  QS_ASSIGN_OR_RETURN(const auto reply, Receive(*call, deadline));
  if (!reply || reply->snapshot() == 0) return absl::DataLossError("the server named no snapshot");
  NoteIndex(reply->index());
  return std::make_unique<RemoteSnapshot>(shared_from_this(), std::move(call), *reply);
}

std::unique_ptr<EventSource> OpenRemoteWatch(PickNode pick, const WatchOptions& options) {
  return std::make_unique<RemoteWatch>(std::move(pick), options);
}

}  // namespace qs::internal
