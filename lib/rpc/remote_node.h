// What a Client shares with its scanners, snapshots and watchers.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "lib/node/stored.h"
#include "lib/rpc/connection.h"
#include "qs/v1/data.grpc.pb.h"

namespace qs::internal {

// Thread-safe.
class RemoteNode : public std::enable_shared_from_this<RemoteNode> {
 public:
  using Stub = v1::Data::Stub;

  explicit RemoteNode(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)), stub_(connection_->channel()) {}

  const std::shared_ptr<Connection>& connection() const { return connection_; }
  Stub& stub() { return stub_; }

  Index index() const { return index_; }
  void NoteIndex(Index index);

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request, absl::Duration timeout) {
    const Deadline deadline = Deadline::After(timeout);
    connection_->Connect(deadline);
    CallContext context(connection_, deadline);
    Reply reply;
    QS_RETURN_IF_ERROR(context.Translate((stub_.*method)(context.get(), request, &reply)));
    return reply;
  }

  template <typename Request, typename Reply>
  std::unique_ptr<ReplyStream<Reply>> Stream(std::unique_ptr<grpc::ClientAsyncReader<Reply>> (
                                                 Stub::*method)(grpc::ClientContext*,
                                                                const Request&,
                                                                grpc::CompletionQueue*, void*),
                                             const Request& request, Deadline deadline) {
    connection_->Connect(deadline);
    return std::make_unique<ReplyStream<Reply>>(
        connection_, [&](auto* context, auto* queue, void* tag) {
          return (stub_.*method)(context, request, queue, tag);
        });
  }

  // The next reply, or none at the end of the stream.
  template <typename Reply>
  absl::StatusOr<std::optional<Reply>> Receive(ReplyStream<Reply>& stream, Deadline deadline) {
    using Outcome = typename ReplyStream<Reply>::Outcome;
    if (connection_->closed()) return ClosedError();
    Reply reply;
    QS_ASSIGN_OR_RETURN(const Outcome outcome, stream.Read(reply, deadline));
    if (outcome == Outcome::kTimeout) return absl::DeadlineExceededError("no reply in time");
    if (outcome == Outcome::kEnd) return std::nullopt;
    return reply;
  }

  // Waits a moment before another try at an unreachable server. False if there is no time for one.
  bool PauseBeforeRetry(Deadline deadline) const;

  // `snapshot` is the server's name for one, or 0 for the current data.
  absl::StatusOr<StoredItems> MultiGet(const std::vector<std::string>& keys,
                                       const ReadOptions& options, uint64_t snapshot);
  absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options, uint64_t snapshot);
  absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenSnapshot(const ReadOptions& options);
  std::unique_ptr<EventSource> Watch(const WatchOptions& options);

 private:
  const std::shared_ptr<Connection> connection_;
  Stub stub_;
  std::atomic<Index> index_ = 0;
};

}  // namespace qs::internal
