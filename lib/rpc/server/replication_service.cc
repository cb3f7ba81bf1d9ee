#include <algorithm>

#include "lib/db/root_writer.h"
#include "lib/db/succession.h"
#include "lib/replication/log_sender.h"
#include "lib/rpc/client/generation_calls.h"
#include "lib/rpc/server/deposed.h"
#include "lib/rpc/server/limited_replies.h"
#include "lib/rpc/server/services.h"
#include "lib/storage/verify.h"
#include "lib/util/status.h"
#include "qs/v1/replication.grpc.pb.h"

namespace qs::internal {
namespace {

absl::Status Describe(const Core& core, v1::Generation& reply) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Current());
  reply = GenerationOf(*database->lineage());
  reply.set_leads(core.CheckLeads().ok());
  reply.set_deposed_by(core.deposed_by());
  return absl::OkStatus();
}

absl::Status PromoteRunning(Core& core, uint64_t min_generation) {
  QS_RETURN_IF_ERROR(CheckPromotable(core));
  if (core.CheckLeads().ok() && min_generation <= core.position().generation) {
    return absl::OkStatus();
  }
  {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Current());
    QS_RETURN_IF_ERROR(CheckComplete(database));
  }
  return core.parts().Promote(min_generation);
}

class ReplicationService final
    : public v1::Replication::WithStreamedUnaryMethod_Fetch<v1::Replication::Service> {
 public:
  explicit ReplicationService(const CallAuthorizer& authorizer) : authorizer_(authorizer) {}

  grpc::Status Follow(grpc::ServerContext* context, const v1::FollowRequest* request,
                      grpc::ServerWriter<v1::Frame>* writer) override {
    return authorizer_.Serve(
        *context, Right::kRead, [&](ReplicationSource& source) -> absl::Status {
          BlockingLogSender sender(source, *request);
          const StallGuard guard(*context);  // A stalled follower must not keep a snapshot slot.
          for (v1::Frame frame;;) {
            QS_RETURN_IF_ERROR(authorizer_.CheckAuthorized(*context));
            QS_RETURN_IF_ERROR(CheckNotDeposed(*source.core()));
            QS_ASSIGN_OR_RETURN(
                const bool filled,
                sender.Next(frame, Deadline::After(CallAuthorizer::kRecheckPeriod)));
            if (filled) QS_RETURN_IF_ERROR(guard.Send(*writer, frame));
          }
        });
  }

  grpc::Status StreamedFetch(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::FetchRequest, v1::FetchReply>* call) override {
    return authorizer_.Serve(*context, Right::kRead, [&](const ReplicationSource& source) {
      Core& core = *source.core();
      const auto answer = [&](const v1::FetchRequest& request,
                              v1::FetchReply& reply) -> absl::Status {
        QS_RETURN_IF_ERROR(
            AnswerWriteAccessCheck(*context, request.database(), request.generation()));
        if (request.generation() != 0 && request.generation() > core.position().generation &&
            authorizer_.Permits(*context, Right::kWrite)) {
          QS_RETURN_IF_ERROR(
              NoteGeneration(core, request.database(), request.generation(), context->peer()));
        }
        return source.Fetch(request, reply);
      };
      return ReplyOnce(limiter_, *context, core, *call, answer);
    });
  }

  grpc::Status ExchangeGeneration(grpc::ServerContext* context, const v1::Generation* request,
                                  v1::Generation* reply) override {
    // Either right is enough to ask.
    const bool tells = request->database() != 0;
    const Right right =
        tells || authorizer_.Permits(*context, Right::kWrite) ? Right::kWrite : Right::kRead;
    return authorizer_.Serve(*context, right, [&](const ReplicationSource& source) -> absl::Status {
      Core& core = *source.core();
      QS_RETURN_IF_ERROR(AnswerWriteAccessCheck(*context, request->database(), request->number()));
      QS_RETURN_IF_ERROR(
          NoteGeneration(core, request->database(), request->number(), context->peer()));
      // The teller stops once it is answered, so the other roots on etcd must know by then.
      if (RootWriter* const writer = core.parts().writer(); tells && writer != nullptr) {
        QS_RETURN_IF_ERROR(Annotate(writer->RecordDeposal(), "cannot depose the other roots"));
      }
      QS_RETURN_IF_ERROR(Describe(core, *reply));
      if (request->database() == reply->database() && request->number() > reply->number()) {
        reply->set_deposed_by(
            std::max(reply->deposed_by(), core.parts().ForwardGeneration(*request)));
      }
      return absl::OkStatus();
    });
  }

  grpc::Status Promote(grpc::ServerContext* context, const v1::PromoteRequest* request,
                       v1::Generation* reply) override {
    return authorizer_.Serve(*context, Right::kWrite, [&](const ReplicationSource& source) {
      QS_RETURN_IF_ERROR(PromoteRunning(*source.core(), request->min_generation()));
      return Describe(*source.core(), *reply);
    });
  }

 private:
  // A request with a generation but no database deposes nobody, and only asks whether the caller
  // may write here. Readers ask that routinely, so a "no" is not counted as a refused call.
  absl::Status AnswerWriteAccessCheck(const grpc::ServerContext& context, uint64_t database,
                                      uint64_t generation) const {
    if (database != 0 || generation == 0 || authorizer_.Permits(context, Right::kWrite)) {
      return absl::OkStatus();
    }
    return absl::PermissionDeniedError("the caller may not write here");
  }

  const CallAuthorizer& authorizer_;
  // Separate from the data service's limiter, whose memory a relay's own readers may hold while
  // they wait for a fetch. Sharing it could deadlock two relays.
  ReadLimiter limiter_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewReplicationService(const CallAuthorizer& authorizer) {
  return std::make_unique<ReplicationService>(authorizer);
}

}  // namespace qs::internal
