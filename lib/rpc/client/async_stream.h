// A streaming call that needs no thread of its own.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "lib/rpc/client/connection.h"

namespace qs::internal {

// Its operations complete on the shared queue, and keep it alive until they have. So its user must
// call Cancel when it has no more use for it. Thread-safe.
class AsyncStream : public std::enable_shared_from_this<AsyncStream> {
 public:
  // Gets a message, or the error that has ended the call. It must not block.
  using Receiver = std::function<void(absl::StatusOr<grpc::ByteBuffer>)>;

  // `method` is as in "/qs.v1.Data/Watch". The call begins with the first Write.
  AsyncStream(const std::shared_ptr<Connection>& connection, const std::string& method);

  // The first must come before any Read, and each later one after a reply. After the `last`, the
  // server sees the end of the requests.
  void Write(const grpc::ByteBuffer& message, bool last = false);
  // Calls `receiver` once, on the shared queue's thread. Only one may be waiting, and none may
  // follow an error.
  void Read(Receiver receiver);
  void Cancel() { context_.get()->TryCancel(); }

  const CallContext& context() const { return context_; }

 private:
  void StartWrite(const grpc::ByteBuffer& message, bool last) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void OnWritten(bool ok);
  void Finish(Receiver receiver);

  CallContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer received_;
  grpc::Status status_;
  Mutex mu_;
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  // A reply may be handled before the end of the write that it answers, and lead to another.
  std::optional<grpc::ByteBuffer> next_write_ ABSL_GUARDED_BY(mu_);
  bool over_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
