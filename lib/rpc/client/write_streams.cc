#include "lib/rpc/client/write_streams.h"

#include <algorithm>
#include <utility>

#include "lib/util/tasks.h"

namespace qs::internal {
namespace {

// An idle stream holds one of the server's threads, and would not notice that the server has gone.
constexpr absl::Duration kLongestIdle = absl::Milliseconds(5);
// A stream keeps the token that it began with, so this bounds how long a replaced token is sent.
constexpr absl::Duration kLongestLife = absl::Milliseconds(80);

using Writer = grpc::ClientReaderWriter<v1::WriteRequest, v1::IndexReply>;

// Stops early if the call has ended; its status then says why.
void Send(const Batch& batch, const v1::Ticket& ticket, Writer& writer) {
  constexpr size_t kMessageBytes = size_t{1} << 20;
  constexpr size_t kItemOverhead = 16;
  v1::WriteRequest request;
  if (ticket.nonce() != 0) *request.mutable_ticket() = ticket;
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
  writer.Write(request);
}

}  // namespace

struct WriteStreams::Stream {
  Stream(std::shared_ptr<Connection> connection, v1::Data::Stub& stub)
      : context(std::move(connection)) {
    context.get()->set_initial_metadata_corked(true);  // Saves a packet before the first message.
    writer = stub.Write(context.get());
  }
  ~Stream() { context.get()->TryCancel(); }

  CallContext context;
  std::unique_ptr<Writer> writer;
  const Deadline life = Deadline::After(kLongestLife);
  Deadline usable_until = Deadline::Now();  // Set when it falls idle.
};

WriteStreams::WriteStreams(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)), stub_(connection_->channel()) {}

WriteStreams::~WriteStreams() = default;

absl::StatusOr<Index> WriteStreams::Write(const Batch& batch, const v1::Ticket& ticket,
                                          Deadline deadline) {
  connection_->Connect(deadline);
  const auto late = [] { return absl::DeadlineExceededError("no reply to a write in time"); };
  if (deadline.passed()) return late();
  std::shared_ptr<Stream> stream = Take();
  const TimerId timer = Runtime::System().RunAt(deadline, [weak = std::weak_ptr(stream)] {
    if (const std::shared_ptr<Stream> slow = weak.lock()) slow->context.get()->TryCancel();
  });
  Send(batch, ticket, *stream->writer);
  v1::IndexReply reply;
  const bool answered = stream->writer->Read(&reply);
  const grpc::Status status = answered ? grpc::Status::OK : stream->writer->Finish();
  Runtime::System().CancelTimer(timer);
  if (answered) {
    if (!deadline.passed()) PutBack(std::move(stream));  // Or the timer may yet cancel it.
    return reply.index();
  }
  if (status.error_code() == grpc::CANCELLED && deadline.passed()) return late();
  QS_RETURN_IF_ERROR(stream->context.Translate(status));
  return absl::UnavailableError("the server ended the call without an answer");
}

std::shared_ptr<WriteStreams::Stream> WriteStreams::Take() {
  {
    std::vector<std::shared_ptr<Stream>> expired;  // Cancelled outside the lock.
    MutexLock lock(mu_);
    if (!idle_.empty() && !idle_.back()->usable_until.passed()) {
      std::shared_ptr<Stream> stream = std::move(idle_.back());
      idle_.pop_back();
      return stream;
    }
    expired.swap(idle_);
  }
  return std::make_shared<Stream>(connection_, stub_);
}

void WriteStreams::PutBack(std::shared_ptr<Stream> stream) {
  if (stream->life.passed()) return;
  stream->usable_until = Deadline::After(kLongestIdle);
  MutexLock lock(mu_);
  idle_.push_back(std::move(stream));
  CloseIdleSoon();
}

void WriteStreams::CloseIdleSoon() {
  if (std::exchange(closing_soon_, true)) return;
  Runtime::System().RunAt(Deadline::After(4 * kLongestIdle), [weak = weak_from_this()] {
    const std::shared_ptr<WriteStreams> self = weak.lock();
    if (self == nullptr) return;
    MutexLock lock(self->mu_);
    std::erase_if(self->idle_, [](const auto& stream) { return stream->usable_until.passed(); });
    self->closing_soon_ = false;
    if (!self->idle_.empty()) self->CloseIdleSoon();
  });
}

}  // namespace qs::internal
