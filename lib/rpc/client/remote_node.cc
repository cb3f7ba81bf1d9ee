#include "lib/rpc/client/remote_node.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "lib/rpc/client/remote_scan.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server_full.h"
#include "lib/util/status.h"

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

}  // namespace

bool IsServerFull(const absl::Status& status) {
  // A write that met a full disk has the same code, and may have committed. Only the message tells
  // the two apart. An older server, which has a thread for each call, gives gRPC's own.
  const std::string message = Message(status);
  return absl::IsResourceExhausted(status) &&
         (message.starts_with(kServerFull) || message == "Server Threadpool Exhausted");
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
  if (one_of_several_) NoteShown(Reached::Find(context.GetServerTrailingMetadata()));
}

void RemoteNode::NoteShown(const std::optional<Reached>& shown) {
  if (!shown) return;
  generation_ = shown->generation;
  progress_->Note(*shown);
}

bool RemoteNode::PauseBeforeRetry(Deadline deadline) {
  absl::SleepFor(std::min(deadline.remaining(), absl::Milliseconds(50)));
  return !deadline.passed();
}

absl::StatusOr<v1::GetReply> RemoteNode::Get(v1::GetRequest& request, absl::Duration timeout) {
  const Deadline deadline = Deadline::After(timeout);
  if (one_of_several_) request.set_reached(progress_->get().Encode());
  while (!get_stream_method_.missing() && !deadline.passed()) {
    std::shared_ptr<GetStream> stream = get_streams_.Take();
    const bool reused = stream != nullptr;
    if (!reused) {
      connection_->Connect(deadline);
      stream = std::make_shared<GetStream>(
          connection_, [this](grpc::ClientContext* context) { return stub_.GetStream(context); });
    }
    absl::StatusOr<v1::GetReply> reply =
        stream->Exchange([&](GetStream::Call& call) { call.Write(request); }, deadline);
    if (reply.ok()) {
      get_streams_.PutBack(std::move(stream));
      if (one_of_several_) NoteShown(Reached::Decode(reply->reached()));
      return reply;
    }
    if (stream->refused()) return reply;
    if (absl::IsUnimplemented(reply.status())) {
      get_stream_method_.Note();
    } else if (reused && absl::IsUnavailable(reply.status())) {
      get_streams_.Clear();  // The server may have ended them all while they were idle.
    } else {
      return reply;
    }
  }
  return Call(&Stub::Get, request, deadline.remaining());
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

}  // namespace qs::internal
