#include "lib/rpc/client/async_stream.h"

#include <utility>

namespace qs::internal {

AsyncStream::AsyncStream(const std::shared_ptr<Connection>& connection, const std::string& method)
    : context_(connection) {
  connection->HurryReconnect();
  context_.get()->set_initial_metadata_corked(true);
  call_ =
      grpc::GenericStub(connection->channel()).PrepareCall(context_.get(), method, &SharedQueue());
  call_->StartCall(nullptr);  // With corked metadata, this starts no operation.
}

void AsyncStream::Write(const grpc::ByteBuffer& message, bool last) {
  MutexLock lock(mu_);
  if (over_) return;
  if (writing_) {
    next_write_ = message;
  } else {
    StartWrite(message, last);
  }
}

void AsyncStream::StartWrite(const grpc::ByteBuffer& message, bool last) {
  writing_ = true;
  grpc::WriteOptions options;
  if (last) options.set_last_message();
  call_->Write(message, options,
               new Completion([self = shared_from_this()](bool ok) { self->OnWritten(ok); }));
}

// A write fails only when the call has ended, and then the read says why.
void AsyncStream::OnWritten(bool ok) {
  MutexLock lock(mu_);
  writing_ = false;
  over_ |= !ok;
  if (next_write_ && !over_) StartWrite(*next_write_, /*last=*/false);
  next_write_.reset();
}

void AsyncStream::Read(Receiver receiver) {
  auto done = [self = shared_from_this(), receiver = std::move(receiver)](bool ok) mutable {
    if (!ok) return self->Finish(std::move(receiver));
    absl::StatusOr<grpc::ByteBuffer> message = grpc::ByteBuffer();
    message->Swap(&self->received_);
    receiver(std::move(message));
  };
  MutexLock lock(mu_);
  call_->Read(&received_, new Completion(std::move(done)));
}

void AsyncStream::Finish(Receiver receiver) {
  auto done = [self = shared_from_this(), receiver = std::move(receiver)](bool /*ok*/) {
    absl::Status status = self->context_.Translate(self->status_);
    status.Update(absl::UnavailableError("the server ended the call"));
    receiver(std::move(status));
  };
  MutexLock lock(mu_);
  over_ = true;
  call_->Finish(&status_, new Completion(std::move(done)));
}

}  // namespace qs::internal
