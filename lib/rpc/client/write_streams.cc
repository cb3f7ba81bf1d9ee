#include "lib/rpc/client/write_streams.h"

#include <utility>

#include "lib/rpc/messages.h"

namespace qs::internal {
namespace {

// An idle stream does not notice that the server has gone, and a write that is sent on it cannot be
// sent again. So a stream is kept only for a write that follows at once.
constexpr absl::Duration kLongestIdle = absl::Milliseconds(5);

// Whether a server that ignores the fields that it does not know would carry out another batch.
bool IsExtended(const Batch& batch) {
  return !batch.lifetimes().empty() || !batch.prefix_deletes().empty() ||
         !batch.prefix_conditions().empty();
}

}  // namespace

WriteStreams::WriteStreams(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)),
      stub_(connection_->channel()),
      plain_(kLongestIdle),
      extended_(kLongestIdle) {}

absl::StatusOr<Index> WriteStreams::Write(const Batch& batch, const v1::Ticket& ticket,
                                          Deadline deadline) {
  connection_->Connect(deadline);
  if (deadline.passed()) return absl::DeadlineExceededError("no reply to a write in time");
  const bool extended = IsExtended(batch);
  StreamPool<Stream>& pool = extended ? extended_ : plain_;
  std::shared_ptr<Stream> stream = pool.Take();
  if (stream == nullptr) {
    stream = std::make_shared<Stream>(connection_, [&](grpc::ClientContext* context) {
      return extended ? stub_.CommitStream(context) : stub_.Write(context);
    });
  }
  const auto send = [&](Stream::Call& call) {
    ToMessages(batch, ticket, [&](const v1::WriteRequest& part) { return call.Write(part); });
  };
  const absl::StatusOr<v1::IndexReply> reply = stream->Exchange(send, deadline);
  if (extended && absl::IsUnimplemented(reply.status())) {
    return absl::UnimplementedError(
        "the server is too old for a time to live, a prefix delete or a prefix condition; nothing "
        "was written; upgrade it");
  }
  QS_RETURN_IF_ERROR(reply.status());
  pool.PutBack(std::move(stream));
  return reply->index();
}

}  // namespace qs::internal
