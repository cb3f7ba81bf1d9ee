// Calls about the past, all of which read the disk.
#include <optional>
#include <utility>

#include "lib/db/history.h"
#include "lib/db/write_list.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server/methods.h"

namespace qs::internal {

Coroutine ServeHistory(Call& call) {
  v1::HistoryRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_RETURN_IF_ERROR(BeginSlowRead(call));
  const auto read = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(KeyHistory history,
                        ReadHistory(*call.core(), request.key(), request.limit()));
    v1::HistoryReply reply;
    reply.set_horizon(history.horizon);
    for (Version& version : history.versions) {
      v1::HistoryReply::Version& added = *reply.add_versions();
      added.set_index(version.index);
      if (version.value) added.set_value(*std::move(version.value));
    }
    call.Put(reply);
    return absl::OkStatus();
  };
  co_return co_await call.Work(read);
}

Coroutine ServeDiff(Call& call) {
  v1::DiffRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_RETURN_IF_ERROR(BeginSlowRead(call, ReadLimiter::Replies::kStream));
  call.EndIfStalled();  // Closing the node waits for the diff.
  const auto put = [&](Difference difference) {
    constexpr size_t kBytesPerSend = size_t{16} << 10;  // Each send costs two changes of thread.
    v1::Difference message;
    ToMessage(std::move(difference), message);
    call.Put(message);
    return call.unsent_bytes() < kBytesPerSend ? absl::OkStatus() : call.SendAndWait();
  };
  const auto diff = [&] {
    absl::Status status = Diff(*call.core(), request.from_index(), request.to_index(), put);
    status.Update(call.SendAndWait());
    return status;
  };
  co_return co_await call.Work(diff);
}

Coroutine ServeListWrites(Call& call) {
  v1::ListWritesRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_RETURN_IF_ERROR(BeginSlowRead(call));
  const auto list = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(WriteList writes, ListWrites(*call.core(), FromMessage(request),
                                                     [&] { return call.Left(); }));
    v1::ListWritesReply reply;
    ToMessage(std::move(writes), reply);
    call.Put(reply);
    return absl::OkStatus();
  };
  co_return co_await call.Work(list);
}

Coroutine ServeDigest(Call& call) {
  v1::DigestRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  // It is not metered, since it would keep the memory for its largest block until its end.
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kReads));
  const auto compute = [&]() -> absl::Status {
    const auto at = request.has_at() ? std::optional(request.at()) : std::nullopt;
    QS_ASSIGN_OR_RETURN(const Digest digest,
                        ComputeDigest(*call.core(), at, [&] { return call.Left(); }));
    v1::DigestReply reply;
    reply.set_index(digest.index);
    reply.set_keys(digest.keys);
    reply.set_hash(digest.hash);
    call.Put(reply);
    return absl::OkStatus();
  };
  co_return co_await call.Work(compute);
}

}  // namespace qs::internal
