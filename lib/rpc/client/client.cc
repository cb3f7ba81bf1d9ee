#include "qs/client.h"

#include <utility>

#include "lib/rpc/client/failover.h"
#include "lib/rpc/client/remote_watch.h"
#include "lib/rpc/messages.h"
#include "lib/util/process.h"
#include "lib/util/shared_threads.h"
#include "lib/util/tasks.h"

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
  GrpcClient(std::shared_ptr<Failover> servers, absl::Duration timeout)
      : servers_(std::move(servers)), timeout_(timeout) {}
  ~GrpcClient() override {
    GrpcClient::Close();
    LeakIfAbandoned(servers_);
    LeakIfAbandoned(async_done_);
  }

  Result Get(std::string_view key, const ReadOptions& options) override {
    return decode_(GetStored(key, options));
  }

  std::optional<Result> TryGet(std::string_view /*key*/, const ReadOptions& /*options*/) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    if (servers_->closed()) return Result(ClosedError());
    return std::nullopt;
  }

  void GetAsync(std::string_view key, const ReadOptions& options,
                std::function<void(Result)> done) override {
    if (absl::Status status = BeginAsync(); !status.ok()) return done(std::move(status));
    const Deadline deadline = Deadline::After(options.timeout);
    const auto get =
        std::make_shared<AsyncGet>(AsyncGet{MakeGetRequest(key, options), std::move(done)});
    servers_->BeforeRead(deadline, [this, get, deadline](absl::StatusOr<Failover::Nodes> nodes) {
      if (!nodes.ok()) return Finish(get, nodes.status());
      get->route.emplace(*std::move(nodes), deadline);
      Continue(get);
    });
  }

  StoredResult GetStored(std::string_view key, const ReadOptions& options) override {
    return Get(MakeGetRequest(key, options), options.timeout);
  }

  absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                   const ReadOptions& options) override {
    return decode_(servers_->Read(options.timeout, [&](const auto& node, absl::Duration share) {
      ReadOptions shorter = options;
      shorter.timeout = share;
      return node->MultiGet(keys, shorter, /*snapshot=*/0);
    }));
  }

  absl::StatusOr<std::optional<Match>> GetFirst(std::span<const std::string_view> keys,
                                                std::string& value,
                                                const ReadOptions& options) override {
    const Deadline deadline = Deadline::After(options.timeout);
    v1::GetFirstRequest request;
    for (const std::string_view key : keys) request.add_keys(key.data(), key.size());
    ToMessage(options, *request.mutable_options());
    absl::StatusOr<v1::GetFirstReply> reply =
        servers_->Read(options.timeout, [&](const auto& node, absl::Duration share) {
          absl::StatusOr<v1::GetFirstReply> answer = node->Call(&Stub::GetFirst, request, share);
          if (answer.ok()) node->NoteIndex(answer->index());
          return answer;
        });
    if (absl::IsUnimplemented(reply.status())) {
      // The server is too old for this call. Reader's own GetFirst uses MultiGet instead.
      ReadOptions shorter = options;
      shorter.timeout = deadline.remaining();
      return Reader::GetFirst(keys, value, shorter);
    }
    QS_RETURN_IF_ERROR(reply.status());
    if (!reply->has_value()) return std::nullopt;
    if (reply->position() >= keys.size()) {
      return absl::DataLossError("the server matched a key that was not asked for");
    }
    QS_ASSIGN_OR_RETURN(Entry entry, Decode(FromMessage(*reply->mutable_value())));
    value = std::move(entry.value);
    return Match{reply->position(), entry.index};
  }

  absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options) override {
    const auto open = [&](const auto& node) { return node->Scan(options, /*snapshot=*/0); };
    return decode_.Wrap(servers_->OpenStream(options.read.timeout, open), options.read.timeout);
  }

  absl::StatusOr<std::unique_ptr<Snapshot>> GetSnapshot(const ReadOptions& options) override {
    const auto open = [&](const auto& node) { return node->OpenSnapshot(options); };
    return decode_.Wrap(servers_->OpenStream(options.timeout, open));
  }

  absl::StatusOr<std::unique_ptr<Watcher>> Watch(const WatchOptions& options) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    if (servers_->closed()) return ClosedError();
    return decode_.Wrap(OpenRemoteWatch(servers_, options));
  }

  Index index() const override { return servers_->index(); }

  absl::Status WaitFor(Index index, absl::Duration timeout) override {
    // When the wait times out on the server, its error says what is holding the node up. The call
    // lasts this much longer, so that the caller gets that error rather than gRPC's bare timeout.
    constexpr absl::Duration kReplyTime = absl::Milliseconds(500);
    const Deadline deadline = Deadline::After(timeout);
    v1::WaitForRequest request;
    request.set_index(index);
    while (true) {
      absl::Status status =
          servers_
              ->Read(deadline.remaining(),
                     [&](const auto& node, absl::Duration share) {
                       request.set_timeout_micros(absl::ToInt64Microseconds(share));
                       return Note(*node, node->Call(&Stub::WaitFor, request, share + kReplyTime));
                     })
              .status();
      if (!absl::IsUnavailable(status)) return status;
      if (!RemoteNode::PauseBeforeRetry(deadline)) {
        return absl::DeadlineExceededError(status.message());
      }
    }
  }

  absl::StatusOr<NodeStats> Stats() override {
    return servers_->Read(
        timeout_, [](const auto& node, absl::Duration share) -> absl::StatusOr<NodeStats> {
          QS_ASSIGN_OR_RETURN(const auto reply, node->Call(&Stub::Stats, v1::StatsRequest(), share,
                                                           RemoteNode::kAnyIndex));
          if (reply.ready()) node->NoteIndex(reply.index());
          return FromMessage(reply);
        });
  }

  Result GetAt(std::string_view key, Index index) override {
    v1::GetRequest request = MakeGetRequest(key, {});
    request.set_at(index);
    return decode_(Get(std::move(request), timeout_));
  }

  absl::StatusOr<KeyHistory> History(std::string_view key, size_t limit) override {
    v1::HistoryRequest request;
    request.set_key(key.data(), key.size());
    request.set_limit(limit);
    QS_ASSIGN_OR_RETURN(v1::HistoryReply reply, Call(&Stub::History, request, timeout_));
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
    // Another server can take over only until the first difference has been passed on.
    std::shared_ptr<RemoteNode> node;
    std::unique_ptr<ReplyStream<v1::Difference>> stream;
    const auto next = [&] { return node->Receive(*stream, Deadline::After(timeout_)); };
    const auto open = [&](const auto& chosen) {
      node = chosen;
      stream = node->Stream(&Stub::AsyncDiff, request, Deadline::After(timeout_));
      return next();
    };
    QS_ASSIGN_OR_RETURN(auto difference, servers_->OpenStream(timeout_, open));
    while (difference) {
      visit(FromMessage(*difference));
      QS_ASSIGN_OR_RETURN(difference, next());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<WriteList> ListWrites(const WriteQuery& query) override {
    absl::StatusOr<v1::ListWritesReply> reply = Call(&Stub::ListWrites, ToMessage(query), timeout_);
    if (absl::IsUnimplemented(reply.status())) {
      return absl::UnimplementedError("the server is too old to list writes; upgrade it");
    }
    QS_RETURN_IF_ERROR(reply.status());
    return FromMessage(*reply);
  }

  absl::StatusOr<Digest> GetDigest(std::optional<Index> at) override {
    v1::DigestRequest request;
    if (at) request.set_at(*at);
    QS_ASSIGN_OR_RETURN(const v1::DigestReply reply,
                        Call(&Stub::Digest, request, absl::InfiniteDuration()));
    return Digest{reply.index(), reply.keys(), reply.hash()};
  }

  absl::StatusOr<std::vector<std::string>> ListDatabases() {
    QS_ASSIGN_OR_RETURN(const v1::ListDatabasesReply reply,
                        Call(&Stub::ListDatabases, v1::ListDatabasesRequest(), timeout_));
    for (const std::string& name : reply.names()) {
      // Callers use the names as directories, so a server must not be able to send one like "..".
      QS_RETURN_IF_ERROR(Annotate(ValidateDatabaseName(name), "the server listed a bad name"));
    }
    return std::vector(reply.names().begin(), reply.names().end());
  }

  void Close() override {
    if (Abandoned()) return;
    servers_->Close();
    MutexLock lock(mu_);
    while (async_calls_ > 0) async_done_->Wait(mu_);
  }

  absl::StatusOr<Index> Write(const Batch& batch) override {
    QS_RETURN_IF_ERROR(batch.Validate());
    return servers_->Write(batch.size_bytes(),
                           [&](RemoteNode& node, const v1::Ticket& ticket,
                               Deadline deadline) -> absl::StatusOr<Index> {
                             QS_ASSIGN_OR_RETURN(const Index index,
                                                 node.writes().Write(batch, ticket, deadline));
                             node.NoteIndex(index);
                             return index;
                           });
  }

  absl::StatusOr<Index> Revert(Index first, Index last) override {
    return RevertWith(first, last, {});
  }

  absl::StatusOr<Index> RevertWith(Index first, Index last, const RevertOptions& options) override {
    v1::RevertRequest request;
    request.set_message(options.message);
    request.set_first(first);
    request.set_last(last);
    return servers_->Write(0, [&](RemoteNode& node, const v1::Ticket& ticket, Deadline deadline) {
      *request.mutable_ticket() = ticket;
      return Note(node,
                  node.Call(&Stub::Revert, request, deadline.remaining(), RemoteNode::kAnyIndex));
    });
  }

 private:
  struct AsyncGet {
    v1::GetRequest request;
    std::function<void(Result)> done;
    std::optional<Failover::Route> route = {};
  };

  void Continue(const std::shared_ptr<AsyncGet>& get) {
    const std::shared_ptr<RemoteNode> node = get->route->node();
    node->StartCall<v1::GetReply>(&Stub::AsyncGet, get->request, get->route->share(),
                                  [this, node, get](absl::StatusOr<v1::GetReply> reply) {
                                    if (servers_->MoveOn(*get->route, reply.status()))
                                      return Continue(get);
                                    Finish(get, Unpack(*node, std::move(reply)));
                                  });
  }

  void Finish(const std::shared_ptr<AsyncGet>& get, StoredResult stored) {
    Runtime::System().RunSoon(Pool::kCallbacks, [this, get, stored = std::move(stored)]() mutable {
      Result result = decode_(std::move(stored));
      RunHostCallback([&] { std::exchange(get->done, nullptr)(std::move(result)); });
      EndAsync();
    });
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request, absl::Duration timeout) {
    return servers_->Read(timeout, [&](const auto& node, absl::Duration share) {
      return node->Call(method, request, share);
    });
  }

  StoredResult Get(v1::GetRequest request, absl::Duration timeout) {
    return servers_->Read(timeout, [&](const auto& node, absl::Duration share) {
      return Unpack(*node, node->Get(request, share));
    });
  }

  static absl::StatusOr<Index> Note(RemoteNode& node, const absl::StatusOr<v1::IndexReply>& reply) {
    QS_RETURN_IF_ERROR(reply.status());
    node.NoteIndex(reply->index());
    return reply->index();
  }

  static StoredResult Unpack(RemoteNode& node, absl::StatusOr<v1::GetReply> reply) {
    QS_RETURN_IF_ERROR(reply.status());
    node.NoteIndex(reply->index());
    if (!reply->has_value()) return std::nullopt;
    return FromMessage(*reply->mutable_value());
  }

  absl::Status BeginAsync() {
    QS_RETURN_IF_ERROR(CheckProcess());
    QS_RETURN_IF_ERROR(CheckCallbackThreads());
    MutexLock lock(mu_);
    if (servers_->closed()) return ClosedError();
    ++async_calls_;
    return absl::OkStatus();
  }

  void EndAsync() {
    MutexLock lock(mu_);
    if (--async_calls_ == 0) async_done_->NotifyAll();
  }

  std::shared_ptr<Failover> servers_;
  const absl::Duration timeout_;
  const Decoder decode_;
  Mutex mu_;
  std::unique_ptr<CondVar> async_done_ = std::make_unique<CondVar>();
  size_t async_calls_ ABSL_GUARDED_BY(mu_) = 0;
};

absl::StatusOr<std::unique_ptr<GrpcClient>> Connect(const ClientOptions& options) {
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("timeout must be positive");
  }
  QS_ASSIGN_OR_RETURN(auto servers, Failover::Open(options));
  return std::make_unique<GrpcClient>(std::move(servers), options.timeout);
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const ClientOptions& options) {
  return internal::Connect(options);
}

absl::StatusOr<std::vector<std::string>> ListDatabases(const ClientOptions& options) {
  QS_ASSIGN_OR_RETURN(const auto client, internal::Connect(options));
  return client->ListDatabases();
}

}  // namespace qs
