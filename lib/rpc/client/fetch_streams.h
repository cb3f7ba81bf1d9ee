// Sending fetches and probes to one node.
#pragma once

#include <memory>

#include "lib/replication/link.h"
#include "lib/rpc/client/connection.h"
#include "lib/rpc/client/stream_pool.h"
#include "qs/v1/replication.grpc.pb.h"

namespace qs::internal {

// They go on standing streams, or as calls of their own to a node that is too old for those.
// Thread-safe.
class FetchStreams : public std::enable_shared_from_this<FetchStreams> {
 public:
  explicit FetchStreams(std::shared_ptr<Connection> connection);
  ~FetchStreams();

  // As Link::Fetch.
  Link::Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, Link::OnReply done);

 private:
  class Stream;
  class Exchange;

  const std::shared_ptr<Connection> connection_;
  v1::Replication::Stub stub_;
  StreamPool<Stream> idle_;
  MissingMethod streams_;
};

}  // namespace qs::internal
