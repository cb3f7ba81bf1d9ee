#include "lib/base/status.h"
#include "lib/replication/feed.h"
#include "lib/rpc/limited_replies.h"
#include "lib/rpc/services.h"
#include "qs/v1/replication.grpc.pb.h"

namespace qs::internal {
namespace {

class ReplicationService final
    : public v1::Replication::WithStreamedUnaryMethod_Fetch<v1::Replication::Service> {
 public:
  explicit ReplicationService(const Reception& reception) : reception_(reception) {}

  grpc::Status Follow(grpc::ServerContext* context, const v1::FollowRequest* request,
                      grpc::ServerWriter<v1::Frame>* writer) override {
    return reception_.Serve(*context, Right::kRead, [&](Publisher& publisher) -> absl::Status {
      Feed feed(publisher, *request);
      const StallGuard guard(*context);  // The feed may hold a snapshot slot.
      for (v1::Frame frame;;) {
        QS_RETURN_IF_ERROR(reception_.CheckStillWelcome(*context));
        QS_ASSIGN_OR_RETURN(const bool filled,
                            feed.Next(frame, Deadline::After(Reception::kPatience)));
        if (filled) QS_RETURN_IF_ERROR(guard.Send(*writer, frame));
      }
    });
  }

  grpc::Status StreamedFetch(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::FetchRequest, v1::FetchReply>* call) override {
    return reception_.Serve(*context, Right::kRead, [&](const Publisher& publisher) {
      return ReplyOnce(limiter_, *context, *publisher.core(), *call,
                       [&](const v1::FetchRequest& request, v1::FetchReply& reply) {
                         return publisher.Fetch(request, reply);
                       });
    });
  }

 private:
  const Reception& reception_;
  // Not the data service's: a relay's own readers may hold that one while they wait for a fetch.
  ReadLimiter limiter_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewReplicationService(const Reception& reception) {
  return std::make_unique<ReplicationService>(reception);
}

}  // namespace qs::internal
