// Sending batches to one server.
#pragma once

#include <memory>
#include <vector>

#include "lib/rpc/client/connection.h"
#include "qs/batch.h"
#include "qs/v1/data.grpc.pb.h"

namespace qs::internal {

// Starting a call costs both ends more than a small write does, so a write that comes right after
// another goes on the same stream. Thread-safe.
class WriteStreams : public std::enable_shared_from_this<WriteStreams> {
 public:
  explicit WriteStreams(std::shared_ptr<Connection> connection);
  ~WriteStreams();

  absl::StatusOr<Index> Write(const Batch& batch, const v1::Ticket& ticket, Deadline deadline);

 private:
  struct Stream;

  std::shared_ptr<Stream> Take();
  void PutBack(std::shared_ptr<Stream> stream);
  void CloseIdleSoon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<Connection> connection_;
  v1::Data::Stub stub_;
  Mutex mu_;
  std::vector<std::shared_ptr<Stream>> idle_ ABSL_GUARDED_BY(mu_);
  bool closing_soon_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
