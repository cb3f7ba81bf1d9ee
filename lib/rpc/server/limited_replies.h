// Sending replies that may be large, within a ReadLimiter.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpc/grpc.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <utility>

#include "lib/rpc/server/connection_limit.h"
#include "lib/rpc/server/services.h"
#include "lib/rpc/server/stalled_call.h"
#include "lib/util/read_limiter.h"
#include "lib/util/status.h"

namespace qs::internal {

inline absl::Status NoRequest() {
  return absl::InvalidArgumentError("the call has no valid request");
}

// What this thread reads while one lives is charged to the call's next reply.
class ReplySender final : private ReadLimiter::Caller {
 public:
  ReplySender(ReadLimiter& limiter, grpc::ServerContext& context, const Core& core,
              ReadLimiter::Replies replies = ReadLimiter::Replies::kStream)
      : context_(context), claim_(limiter, this, replies), core_(core) {}

  // Whether the call was ended because its caller stalled.
  bool abandoned() const { return abandoned_; }

  // Sends `reply` and frees it. The `last` of a call leaves together with the status if it is
  // small.
  template <typename Stream, typename Reply>
  absl::Status Send(Stream& stream, Reply&& reply, bool last = false) {
    return SendWith(std::forward<Reply>(reply), [&](const Reply& owned) {
      grpc::WriteOptions options;
      if (last && !claim_.holding()) options.set_last_message();
      return stream.Write(owned, options);
    });
  }

  // The same, where `write` blocks until the reply has left and returns whether it has.
  template <typename Reply, typename Write>
  absl::Status SendWith(Reply&& reply, const Write& write) {
    const size_t bytes = WireBytes(reply);
    const bool sent = claim_.Send(bytes, [&] {
      Reply owned;
      owned.Swap(&reply);
      // The caller may have given up while the read waited for its turn.
      return !(claim_.holding() && context_.IsCancelled()) && write(owned);
    });
    claim_.Release();
    if (abandoned_) {
      core_.Log(LogLevel::kWarning,
                fmt::format("ended a call of {}, which was not taking a reply of {} bytes while "
                            "other reads waited for the memory",
                            context_.peer(), bytes));
    }
    return sent ? absl::OkStatus() : CallerLeft();
  }

 private:
  static size_t WireBytes(const google::protobuf::MessageLite& reply) {
    return reply.ByteSizeLong();
  }
  static size_t WireBytes(const grpc::ByteBuffer& reply) { return reply.Length(); }

  bool Left() override { return context_.IsCancelled(); }
  // gRPC shows nothing of a write in progress, so this counts for the whole connection.
  uint64_t BytesTaken() override { return ConnectionLimit::BytesTakenBy(context_.peer()); }
  void Abandon() override {
    abandoned_ = true;
    // As TryCancel does, but with a cause.
    grpc_call_cancel_with_status(context_.c_call(), GRPC_STATUS_UNAVAILABLE, kStalledCall, nullptr);
  }

  grpc::ServerContext& context_;
  ReadLimiter::Claim claim_;
  const Core& core_;
  std::atomic<bool> abandoned_ = false;
};

// Serves a call with one reply. gRPC's plain handlers send theirs only after they have returned,
// when nothing could count it any more, so these calls are served as streams of one message.
template <typename Request, typename Reply, typename Handler>
absl::Status ReplyOnce(ReadLimiter& limiter, grpc::ServerContext& context, const Core& core,
                       grpc::ServerUnaryStreamer<Request, Reply>& call, const Handler& handler) {
  Request request;
  if (!call.Read(&request)) return NoRequest();
  ReplySender sender(limiter, context, core, ReadLimiter::Replies::kOne);
  Reply reply;
  QS_RETURN_IF_ERROR(handler(request, reply));
  return sender.Send(call, std::move(reply), /*last=*/true);
}

}  // namespace qs::internal
