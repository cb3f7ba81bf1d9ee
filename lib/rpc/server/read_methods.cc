// Reads of keys. Each tries memory on the event loop, and only then goes to a worker thread.
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/db/history.h"
#include "lib/db/read_path.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server/memory_reads.h"
#include "lib/rpc/server/methods.h"
#include "lib/rpc/server/proxy_read.h"

namespace qs::internal {
namespace {

using PutItems = absl::FunctionRef<absl::Status(StoredItems)>;

template <typename Request>
std::span<const std::string* const> KeysIn(const Request& request) {
  return {request.keys().data(), static_cast<size_t>(request.keys_size())};
}

// The answer copies the keys of its request.
template <typename Request>
void ChargeKeys(const Request& request) {
  ReadMeter::ChargeAnswer(request.ByteSizeLong() + request.keys_size() * sizeof(StoredItem));
}

template <typename Request>
std::vector<std::string> CopyKeys(const Request& request) {
  ChargeKeys(request);
  return {request.keys().begin(), request.keys().end()};
}

Coroutine ReadOnProxy(Call& call, const ReadOptions& options,
                      absl::FunctionRef<absl::Status(ProxyRead&)> start, PutItems put) {
  const Deadline deadline = Deadline::After(options.timeout);
  ProxyRead read(*call.core(), options, call.Waker());
  bool answered = false;
  const auto finish = [&]() -> absl::Status {
    answered = true;
    QS_ASSIGN_OR_RETURN(StoredItems found, read.Finish());
    return put(std::move(found));
  };
  const auto begin = [&]() -> absl::Status {
    QS_RETURN_IF_ERROR(start(read));
    return read.fetching() ? absl::OkStatus() : finish();
  };
  QS_CO_RETURN_IF_ERROR(co_await call.Work(begin, Call::Keep::kWhatWasRead));
  if (answered) co_return absl::OkStatus();
  while (read.fetching() && !deadline.passed() && !call.Left()) {
    QS_CO_RETURN_IF_ERROR(co_await call.Sleep(deadline));
  }
  co_return co_await call.Work(finish);
}

// If `here` is not null, the reply says how far the caller has been shown.
Coroutine AnswerGet(Call& call, const v1::GetRequest& request, const Reached* here) {
  Core& core = *call.core();
  const ReadOptions options = ReadOptionsOf(call, request.options());
  const Index index = core.index();
  const auto put = [&](StoredResult found) -> absl::Status {
    QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> entry, std::move(found));
    v1::GetReply reply;
    reply.set_index(index);
    if (entry) {
      QS_RETURN_IF_ERROR(
          ToMessage(*std::move(entry), request.options().accept_zstd(), *reply.mutable_value()));
    }
    if (here != nullptr) reply.set_reached(EncodeShown(core, *here));
    call.Put(reply);
    return absl::OkStatus();
  };
  if (!request.has_at()) {
    std::optional<StoredResult> found = ReadFromMemory(core, request.key(), options);
    if (found) co_return put(*std::move(found));
  }

  QS_CO_RETURN_IF_ERROR(BeginSlowRead(call));
  if (core.role() == Role::kProxy && !request.has_at()) {
    const auto start = [&](ProxyRead& read) { return read.Start(request.key()); };
    const auto put_only = [&](StoredItems found) { return put(std::move(found.items[0].entry)); };
    co_return co_await ReadOnProxy(call, options, start, put_only);
  }
  const auto read = [&] {
    return put(request.has_at() ? ReadAt(core, request.key(), request.at())
                                : Read(core, request.key(), options));
  };
  co_return co_await call.Work(read);
}

Coroutine AnswerStreamedGet(Call& call, v1::GetRequest& request) {
  QS_CO_RETURN_IF_ERROR(call.AdmitReader());
  const std::optional<Reached> wanted =
      request.reached().empty() ? std::nullopt : Reached::Decode(request.reached());
  if (!wanted) co_return co_await AnswerGet(call, request, nullptr);
  Reached here;
  QS_CO_RETURN_IF_ERROR(co_await AwaitReached(call, *wanted, here));
  co_return co_await AnswerGet(call, request, &here);
}

// Reads the present. `read_on_disk` is for a node that has all its values.
template <typename Request>
Coroutine ReadKeys(Call& call, const Request& request, const ReadOptions& options, Wanted wanted,
                   absl::FunctionRef<absl::Status()> read_on_disk, PutItems put) {
  std::optional<StoredItems> found = ReadFromMemory(*call.core(), KeysIn(request), wanted, options);
  if (found) co_return put(*std::move(found));
  QS_CO_RETURN_IF_ERROR(BeginSlowRead(call));
  if (call.core()->role() != Role::kProxy) co_return co_await call.Work(read_on_disk);
  const auto start = [&](ProxyRead& read) {
    ChargeKeys(request);
    return read.Start(KeysIn(request), wanted);
  };
  co_return co_await ReadOnProxy(call, options, start, put);
}

}  // namespace

ReadOptions ReadOptionsOf(Call& call, const v1::ReadOptions& message, ReadOptions defaults) {
  defaults.traceparent = Metadata(call.context(), "traceparent", "");
  const ReadOptions options = FromMessage(message, defaults);
  if (const std::string_view trace = ValidTraceparent(options.traceparent); !trace.empty()) {
    call.core()->Log(LogLevel::kDebug,
                     fmt::format("traceparent={} read by {}", trace, call.peer()));
  }
  return options;
}

absl::Status BeginSlowRead(Call& call, ReadLimiter::Replies replies) {
  call.MeterReads(call.server().read_memory, replies);
  return call.Enter(Limit::kReads);
}

Coroutine ServeGet(Call& call) {
  v1::GetRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  co_return co_await AnswerGet(call, request, nullptr);
}

Coroutine ServeGetStream(Call& call) { return AnswerEach(call, AnswerStreamedGet); }

Coroutine ServeMultiGet(Call& call) {
  v1::MultiGetRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  Core& core = *call.core();
  const ReadOptions options = ReadOptionsOf(call, request.options());
  QS_CO_ASSIGN_OR_RETURN(const auto snapshot,
                         call.server().snapshots.Find({&core, request.snapshot()}));
  const auto put = [&](StoredItems found) -> absl::Status {
    v1::Page reply;
    reply.set_index(found.index);
    QS_RETURN_IF_ERROR(
        ToMessage(std::move(found.items), request.options().accept_zstd(), *reply.mutable_items()));
    call.Put(reply);
    return absl::OkStatus();
  };
  const auto read = [&]() -> absl::Status {
    const std::vector<std::string> keys = CopyKeys(request);
    QS_ASSIGN_OR_RETURN(StoredItems found, snapshot ? snapshot->MultiGet(keys, options)
                                                    : ReadMany(core, keys, options));
    return put(std::move(found));
  };
  if (snapshot == nullptr) {
    co_return co_await ReadKeys(call, request, options, Wanted::kAll, read, put);
  }
  QS_CO_RETURN_IF_ERROR(BeginSlowRead(call));
  co_return co_await call.Work(read);
}

Coroutine ServeGetFirst(Call& call) {
  v1::GetFirstRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  const ReadOptions options = ReadOptionsOf(call, request.options());
  const auto put_first = [&](StoredFirst first) -> absl::Status {
    v1::GetFirstReply reply;
    reply.set_index(first.index);
    if (first.position) {
      reply.set_position(*first.position);
      QS_RETURN_IF_ERROR(ToMessage(std::move(first.entry), request.options().accept_zstd(),
                                   *reply.mutable_value()));
    }
    call.Put(reply);
    return absl::OkStatus();
  };
  const auto put = [&](StoredItems tried) {
    if (tried.items.empty() || !tried.items.back().entry) return put_first({{}, {}, tried.index});
    return put_first({tried.items.size() - 1, *std::move(tried.items.back().entry), tried.index});
  };
  const auto read = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(StoredFirst first, ReadFirst(*call.core(), CopyKeys(request), options));
    return put_first(std::move(first));
  };
  co_return co_await ReadKeys(call, request, options, Wanted::kUpToFirstFound, read, put);
}

}  // namespace qs::internal
