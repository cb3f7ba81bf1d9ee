#include <algorithm>

#include "lib/base/status.h"
#include "lib/replication/feed.h"
#include "lib/replication/follower.h"
#include "lib/rpc/deposed.h"
#include "lib/rpc/generation_calls.h"
#include "lib/rpc/limited_replies.h"
#include "lib/rpc/parent_notifier.h"
#include "lib/rpc/services.h"
#include "lib/storage/verify.h"
#include "qs/v1/replication.grpc.pb.h"

namespace qs::internal {
namespace {

absl::Status Describe(const Core& core, v1::Generation& reply) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.database());
  reply = GenerationOf(*database->lineage());
  reply.set_leads(core.CheckLeads().ok());
  reply.set_deposed_by(core.deposed_by());
  return absl::OkStatus();
}

absl::Status PromoteRunning(Core& core, uint64_t min_generation) {
  QS_RETURN_IF_ERROR(core.CheckPromotable());
  if (core.CheckLeads().ok() && min_generation <= core.position().generation) {
    return absl::OkStatus();
  }
  {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.database());
    QS_RETURN_IF_ERROR(CheckComplete(database));
  }
  auto* const follower = core.Find<Follower>();
  QS_RETURN_IF_ERROR(follower ? follower->Promote(min_generation) : core.Promote(min_generation));
  if (auto* const notifier = core.Find<ParentNotifier>()) notifier->NotifyNow();
  return absl::OkStatus();
}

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
        QS_RETURN_IF_ERROR(CheckNotDeposed(*publisher.core()));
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
      Core& core = *publisher.core();
      const auto answer = [&](const v1::FetchRequest& request,
                              v1::FetchReply& reply) -> absl::Status {
        QS_RETURN_IF_ERROR(AnswerWhetherWriter(*context, request.database(), request.generation()));
        if (request.generation() != 0 && request.generation() > core.position().generation &&
            reception_.Permits(*context, Right::kWrite)) {
          QS_RETURN_IF_ERROR(
              core.NoteGeneration(request.database(), request.generation(), context->peer()));
        }
        return publisher.Fetch(request, reply);
      };
      return ReplyOnce(limiter_, *context, core, *call, answer);
    });
  }

  grpc::Status ExchangeGeneration(grpc::ServerContext* context, const v1::Generation* request,
                                  v1::Generation* reply) override {
    // Either right is enough to ask.
    const bool tells = request->database() != 0;
    const Right right =
        tells || reception_.Permits(*context, Right::kWrite) ? Right::kWrite : Right::kRead;
    return reception_.Serve(*context, right, [&](const Publisher& publisher) -> absl::Status {
      Core& core = *publisher.core();
      QS_RETURN_IF_ERROR(AnswerWhetherWriter(*context, request->database(), request->number()));
      QS_RETURN_IF_ERROR(
          core.NoteGeneration(request->database(), request->number(), context->peer()));
      QS_RETURN_IF_ERROR(Describe(core, *reply));
      auto* const notifier = core.Find<ParentNotifier>();
      if (notifier != nullptr && core.role() == Role::kReplica &&
          request->database() == reply->database() && request->number() > reply->number()) {
        reply->set_deposed_by(std::max(reply->deposed_by(), notifier->Relay(*request)));
      }
      return absl::OkStatus();
    });
  }

  grpc::Status Promote(grpc::ServerContext* context, const v1::PromoteRequest* request,
                       v1::Generation* reply) override {
    return reception_.Serve(*context, Right::kWrite, [&](const Publisher& publisher) {
      QS_RETURN_IF_ERROR(PromoteRunning(*publisher.core(), request->min_generation()));
      return Describe(*publisher.core(), *reply);
    });
  }

 private:
  // A generation of no database deposes nobody, and asks whether the caller may write here. To ask
  // is no offence, so the refusal is not counted.
  absl::Status AnswerWhetherWriter(const grpc::ServerContext& context, uint64_t database,
                                   uint64_t generation) const {
    if (database != 0 || generation == 0 || reception_.Permits(context, Right::kWrite)) {
      return absl::OkStatus();
    }
    return absl::PermissionDeniedError("the caller may not write here");
  }

  const Reception& reception_;
  // Not the data service's: a relay's own readers may hold that one while they wait for a fetch.
  ReadLimiter limiter_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewReplicationService(const Reception& reception) {
  return std::make_unique<ReplicationService>(reception);
}

}  // namespace qs::internal
