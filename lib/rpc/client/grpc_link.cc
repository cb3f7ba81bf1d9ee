#include "lib/rpc/client/grpc_link.h"

#include "lib/rpc/client/connection.h"
#include "lib/rpc/client/fetch_streams.h"
#include "qs/v1/replication.grpc.pb.h"

namespace qs::internal {
namespace {

class GrpcFrameStream final : public FrameStream {
 public:
  GrpcFrameStream(std::shared_ptr<Connection> connection, v1::Replication::Stub& stub,
                  const v1::FollowRequest& request)
      : frames_(std::move(connection), [&](auto* context, auto* queue, void* tag) {
          return stub.AsyncFollow(context, request, queue, tag);
        }) {}

  absl::StatusOr<bool> Read(v1::Frame& frame, Deadline deadline) override {
    using Outcome = ReplyStream<v1::Frame>::Outcome;
    QS_ASSIGN_OR_RETURN(const Outcome outcome, frames_.Read(frame, deadline));
    if (outcome == Outcome::kEnd) return absl::UnavailableError("the upstream ended the stream");
    return outcome == Outcome::kReply;
  }

 private:
  ReplyStream<v1::Frame> frames_;
};

class GrpcLink final : public Link {
 public:
  explicit GrpcLink(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)), stub_(connection_->channel()) {}

  void Connect(Deadline deadline) override { connection_->Connect(deadline); }

  std::unique_ptr<FrameStream> Follow(const v1::FollowRequest& request) override {
    return std::make_unique<GrpcFrameStream>(connection_, stub_, request);
  }

  Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, OnReply done) override {
    return fetches_->Fetch(request, deadline, std::move(done));
  }

  void Close() override { connection_->Close(); }

 private:
  const std::shared_ptr<Connection> connection_;
  v1::Replication::Stub stub_;
  const std::shared_ptr<FetchStreams> fetches_ = std::make_shared<FetchStreams>(connection_);
};

}  // namespace

Dialer GrpcDialer(Security security, std::string database) {
  return [security = std::move(security), database = std::move(database)](
             const std::string& address) -> absl::StatusOr<std::unique_ptr<Link>> {
    QS_ASSIGN_OR_RETURN(auto connection, Connection::Open(address, security, database));
    return std::make_unique<GrpcLink>(std::move(connection));
  };
}

}  // namespace qs::internal
