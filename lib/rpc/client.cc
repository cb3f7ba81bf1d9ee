#include "qs/client.h"

#include <utility>

#include "lib/base/executor.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/remote_node.h"

namespace qs {
namespace internal {
namespace {

using Stub = RemoteNode::Stub;

v1::GetRequest MakeGetRequest(std::string_view key, const ReadOptions& options) {
  v1::GetRequest request;
  request.set_key(key.data(), key.size());
  ToMessage(options, *request.mutable_options());
  return request;
}

class GrpcClient final : public Client {
 public:
  GrpcClient(std::shared_ptr<Connection> connection, absl::Duration timeout)
      : node_(std::make_shared<RemoteNode>(std::move(connection))), timeout_(timeout) {}
  ~GrpcClient() override { GrpcClient::Close(); }

  Result Get(std::string_view key, const ReadOptions& options) override {
    return decode_(GetStored(key, options));
  }

  std::optional<Result> TryGet(std::string_view /*key*/, const ReadOptions& /*options*/) override {
    if (node_->connection()->closed()) return Result(ClosedError());
    return std::nullopt;
  }

  void GetAsync(std::string_view key, const ReadOptions& options,
                std::function<void(Result)> done) override {
    if (!BeginAsync()) return done(ClosedError());
    const v1::GetRequest request = MakeGetRequest(key, options);
    CallAsync<v1::GetReply>(
        node_->connection(), Deadline::After(options.timeout),
        [&](auto* context, auto* queue) { return node_->stub().AsyncGet(context, request, queue); },
        [this, done = std::move(done)](absl::StatusOr<v1::GetReply> reply) mutable {
          RunSoon(Pool::kCallbacks,
                  [this, done = std::move(done), reply = std::move(reply)]() mutable {
                    std::exchange(done, nullptr)(decode_(Unpack(std::move(reply))));
                    EndAsync();
                  });
        });
  }

  StoredResult GetStored(std::string_view key, const ReadOptions& options) override {
    return Unpack(node_->Call(&Stub::Get, MakeGetRequest(key, options), options.timeout));
  }

  absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                   const ReadOptions& options) override {
    return decode_(node_->MultiGet(keys, options, /*snapshot=*/0));
  }

  absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options) override {
    return decode_.Wrap(node_->Scan(options, /*snapshot=*/0), options.read.timeout);
  }

  absl::StatusOr<std::unique_ptr<Snapshot>> GetSnapshot(const ReadOptions& options) override {
    return decode_.Wrap(node_->OpenSnapshot(options));
  }

  absl::StatusOr<std::unique_ptr<Watcher>> Watch(const WatchOptions& options) override {
    if (node_->connection()->closed()) return ClosedError();
    return decode_.Wrap(node_->Watch(options));
  }

  Index index() const override { return node_->index(); }

  absl::Status WaitFor(Index index, absl::Duration timeout) override {
    // The server's own timeout says what it is waiting for, so that is given time to arrive.
    constexpr absl::Duration kReplyTime = absl::Milliseconds(500);
    const Deadline deadline = Deadline::After(timeout);
    v1::WaitForRequest request;
    request.set_index(index);
    while (true) {
      request.set_timeout_micros(absl::ToInt64Microseconds(deadline.remaining()));
      absl::Status status =
          Note(node_->Call(&Stub::WaitFor, request, deadline.remaining() + kReplyTime)).status();
      if (!absl::IsUnavailable(status)) return status;
      if (!node_->PauseBeforeRetry(deadline)) return absl::DeadlineExceededError(status.message());
    }
  }

  absl::StatusOr<NodeStats> Stats() override {
    QS_ASSIGN_OR_RETURN(const auto reply, node_->Call(&Stub::Stats, v1::StatsRequest(), timeout_));
    if (reply.ready()) node_->NoteIndex(reply.index());
    return FromMessage(reply);
  }

  Result GetAt(std::string_view key, Index index) override {
    v1::GetRequest request = MakeGetRequest(key, {});
    request.set_at(index);
    return decode_(Unpack(node_->Call(&Stub::Get, request, timeout_)));
  }

  absl::StatusOr<KeyHistory> History(std::string_view key, size_t limit) override {
    v1::HistoryRequest request;
    request.set_key(key.data(), key.size());
    request.set_limit(limit);
    QS_ASSIGN_OR_RETURN(v1::HistoryReply reply, node_->Call(&Stub::History, request, timeout_));
    KeyHistory history{{}, reply.horizon()};
    for (v1::HistoryReply::Version& version : *reply.mutable_versions()) {
      history.versions.push_back({version.index(), std::nullopt});
      if (version.has_value()) history.versions.back().value = std::move(*version.mutable_value());
    }
    return history;
  }

  absl::Status Diff(Index from, Index to, const std::function<void(Difference)>& visit) override {
    v1::DiffRequest request;
    request.set_from_index(from);
    request.set_to_index(to);
    const auto stream = node_->Stream(&Stub::AsyncDiff, request, Deadline::After(timeout_));
    while (true) {
      QS_ASSIGN_OR_RETURN(auto difference, node_->Receive(*stream, Deadline::After(timeout_)));
      if (!difference) return absl::OkStatus();
      visit(FromMessage(*difference));
    }
  }

  absl::StatusOr<Digest> GetDigest(std::optional<Index> at) override {
    v1::DigestRequest request;
    if (at) request.set_at(*at);
    QS_ASSIGN_OR_RETURN(const v1::DigestReply reply,
                        node_->Call(&Stub::Digest, request, absl::InfiniteDuration()));
    return Digest{reply.index(), reply.keys(), reply.hash()};
  }

  void Close() override {
    node_->connection()->Close();
    MutexLock lock(mu_);
    while (async_calls_ > 0) async_done_.Wait(mu_);
  }

  absl::StatusOr<Index> Write(const Batch& batch) override {
    QS_RETURN_IF_ERROR(batch.Validate());
    const Deadline deadline = Deadline::After(timeout_);
    node_->connection()->Connect(deadline);
    CallContext context(node_->connection(), deadline);
    context.get()->set_initial_metadata_corked(true);  // It goes with the first message.
    v1::IndexReply reply;
    const auto writer = node_->stub().Write(context.get(), &reply);
    Send(batch, *writer);
    QS_RETURN_IF_ERROR(context.Translate(writer->Finish()));
    return Note(reply);
  }

  absl::StatusOr<Index> Revert(Index first, Index last) override {
    v1::RevertRequest request;
    request.set_first(first);
    request.set_last(last);
    return Note(node_->Call(&Stub::Revert, request, timeout_));
  }

 private:
  // Stops early if the call has ended; its status then says why.
  static void Send(const Batch& batch, grpc::ClientWriter<v1::WriteRequest>& writer) {
    constexpr size_t kMessageBytes = size_t{1} << 20;
    constexpr size_t kItemOverhead = 16;
    v1::WriteRequest request;
    size_t bytes = 0;
    const auto added = [&](size_t item_bytes) {
      if ((bytes += item_bytes + kItemOverhead) < kMessageBytes) return true;
      bytes = 0;
      request.set_more(true);
      return writer.Write(std::exchange(request, {}));
    };
    for (const auto& [key, index] : batch.conditions()) {
      v1::WriteRequest::Condition& condition = *request.add_conditions();
      condition.set_key(key);
      condition.set_index(index);
      if (!added(key.size())) return;
    }
    for (const auto& [key, value] : batch.operations()) {
      v1::WriteRequest::Operation& operation = *request.add_operations();
      operation.set_key(key);
      if (value) operation.set_value(*value);
      if (!added(key.size() + operation.value().size())) return;
    }
    writer.WriteLast(request, {});
  }

  absl::StatusOr<Index> Note(const absl::StatusOr<v1::IndexReply>& reply) {
    QS_RETURN_IF_ERROR(reply.status());
    node_->NoteIndex(reply->index());
    return reply->index();
  }

  StoredResult Unpack(absl::StatusOr<v1::GetReply> reply) {
    QS_RETURN_IF_ERROR(reply.status());
    node_->NoteIndex(reply->index());
    if (!reply->has_value()) return std::nullopt;
    return FromMessage(*reply->mutable_value());
  }

  bool BeginAsync() {
    MutexLock lock(mu_);
    if (node_->connection()->closed()) return false;
    ++async_calls_;
    return true;
  }

  void EndAsync() {
    MutexLock lock(mu_);
    if (--async_calls_ == 0) async_done_.NotifyAll();
  }

  const std::shared_ptr<RemoteNode> node_;
  const absl::Duration timeout_;
  const Decoder decode_;
  Mutex mu_;
  CondVar async_done_;
  size_t async_calls_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace
}  // namespace internal

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const ClientOptions& options) {
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("timeout must be positive");
  }
  QS_ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(options.address, options.security,
                                                                  options.database));
  return std::make_unique<internal::GrpcClient>(std::move(connection), options.timeout);
}

}  // namespace qs
