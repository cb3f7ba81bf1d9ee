// Sending batches to one server.
#pragma once

#include <memory>

#include "lib/rpc/client/blocking_stream.h"
#include "lib/rpc/client/stream_pool.h"
#include "qs/batch.h"
#include "qs/v1/data.grpc.pb.h"

namespace qs::internal {

// Thread-safe.
class WriteStreams {
 public:
  explicit WriteStreams(std::shared_ptr<Connection> connection);

  absl::StatusOr<Index> Write(const Batch& batch, const v1::Ticket& ticket, Deadline deadline);

 private:
  using Stream = BlockingStream<v1::WriteRequest, v1::IndexReply>;

  const std::shared_ptr<Connection> connection_;
  v1::Data::Stub stub_;
  StreamPool<Stream> plain_;     // Of Write, which every server has.
  StreamPool<Stream> extended_;  // Of CommitStream.
};

}  // namespace qs::internal
