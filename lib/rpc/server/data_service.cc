#include <algorithm>
#include <deque>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "lib/db/history.h"
#include "lib/db/local_snapshot.h"
#include "lib/db/read_path.h"
#include "lib/db/root_writer.h"
#include "lib/db/watch.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/reached.h"
#include "lib/rpc/server/deposed.h"
#include "lib/rpc/server/limited_replies.h"
#include "lib/rpc/server/services.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"
#include "qs/v1/data.grpc.pb.h"

namespace qs::internal {
namespace {

using Context = grpc::ServerContext;
using CorePointer = const std::shared_ptr<Core>&;

template <typename Request, typename Reply>
using Unary = grpc::ServerUnaryStreamer<Request, Reply>;
using WatchStream = grpc::ServerSplitStreamer<v1::WatchRequest, grpc::ByteBuffer>;

absl::Status Answer(const absl::StatusOr<Index>& index, v1::IndexReply& reply) {
  if (index.ok()) reply.set_index(*index);
  return index.status();
}

// Also logs the read if it is traced. The result points into `context` and `message`.
ReadOptions OptionsOf(const Context& context, const Core& core, const v1::ReadOptions& message,
                      ReadOptions defaults = {}) {
  defaults.traceparent = Metadata(context, "traceparent", "");
  const ReadOptions options = FromMessage(message, defaults);
  if (const std::string_view trace = ValidTraceparent(options.traceparent); !trace.empty()) {
    core.Log(LogLevel::kDebug, fmt::format("traceparent={} read by {}", trace, context.peer()));
  }
  return options;
}

ScanOptions OptionsOf(const Context& context, const Core& core, const v1::ScanRequest& request) {
  return FromMessage(request, OptionsOf(context, core, request.options(), ScanOptions().read));
}

// Copies the keys of a request, and charges them to the thread's ReadMeter.
template <typename Request>
std::vector<std::string> KeysOf(const Request& request) {
  ReadMeter::ChargeAnswer(request.ByteSizeLong() + request.keys_size() * sizeof(StoredItem));
  return {request.keys().begin(), request.keys().end()};
}

// Both calls that scan begin with this, before they read anything.
v1::Page FirstPage(const ItemSource& scan, const v1::ScanRequest& request) {
  v1::Page page;
  page.set_index(scan.index());
  page.set_reverse(request.reverse());
  return page;
}

absl::StatusOr<v1::Page> NextPage(ItemSource& scan, const v1::ScanRequest& request) {
  const Deadline deadline = Deadline::After(FromMessage(request.options()).timeout);
  QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items, scan.NextPage(deadline));
  v1::Page page;
  page.set_index(scan.index());
  QS_RETURN_IF_ERROR(
      ToMessage(std::move(items), request.options().accept_zstd(), *page.mutable_items()));
  return page;
}

// The name under which to keep the scan's snapshot if its call stalls. 0 if the caller cannot
// resume a scan, or has a snapshot of its own.
uint64_t ScanId(const Context& context) {
  uint64_t id = 0;
  return absl::SimpleAtoi(std::string(Metadata(context, kScanIdKey, "0")), &id) ? id : 0;
}

RequestId RequestIdOf(const v1::Ticket& ticket) { return {ticket.nonce(), ticket.after()}; }

// Runs `handler` unless this node is behind what the caller has seen elsewhere.
absl::Status RunIfReached(Context& context, const Core& core,
                          absl::FunctionRef<absl::Status()> handler) {
  const std::optional<Reached> wanted = Reached::Find(context.client_metadata());
  if (!wanted) return handler();
  const auto reached = [&] {
    Reached here{core.position().generation, core.index()};
    if (const auto database = core.db().Current(); database.ok()) {
      const std::shared_ptr<const Lineage> lineage = (*database)->lineage();
      if (lineage->generation() == here.generation) here.generation_id = lineage->generation_id();
    }
    return here;
  };
  if (reached().Below(*wanted)) {
    core.WaitFor(wanted->index, Deadline::After(CallAuthorizer::kRecheckPeriod)).IgnoreError();
  }
  Reached shown = reached();
  if (shown.ClashesWith(*wanted)) return absl::UnavailableError(DescribeClash(shown.generation));
  if (shown.Below(*wanted)) {
    return absl::UnavailableError(fmt::format(
        "this node is at index {} of generation {}, behind the {} of generation {} that the client "
        "has seen",
        shown.index, shown.generation, wanted->index, wanted->generation));
  }
  absl::Status status = handler();
  // The trailer must cover all that the call showed. A read can see a commit that has not been
  // announced yet, so the index is read from the database.
  if (const auto database = core.db().Current(); database.ok()) {
    const auto head = (*database)->ReadMeta<Head>(Head::kKey);
    if (head.ok() && head->has_value()) shown.index = (*head)->index;
  }
  if (core.ready()) context.AddTrailingMetadata(Reached::kKey, shown.Encode());
  return status;
}

using WriteStream = grpc::ServerReaderWriter<v1::IndexReply, v1::WriteRequest>;

// `request` is the batch's first message.
absl::Status ReceiveBatch(WriteStream& stream, v1::WriteRequest& request, PreparedBatch& batch,
                          RequestId& ticket) {
  while (true) {
    if (request.has_ticket()) ticket = RequestIdOf(request.ticket());
    for (const v1::WriteRequest::Condition& condition : request.conditions()) {
      QS_RETURN_IF_ERROR(batch.Require(condition.key(), condition.index()));
    }
    for (const v1::WriteRequest::Operation& operation : request.operations()) {
      std::optional<std::string_view> value;
      if (operation.has_value()) value = operation.value();
      QS_RETURN_IF_ERROR(batch.Add(operation.key(), value));
    }
    if (!request.more()) break;
    if (!stream.Read(&request)) {
      return absl::InvalidArgumentError("the batch was cut short; nothing was written");
    }
  }
  v1::WriteRequest().Swap(&request);  // Clearing it would keep its memory.
  return absl::OkStatus();
}

using Data = v1::Data;
using ScannerStream = grpc::ServerReaderWriter<v1::Page, v1::ScannerRequest>;
using StreamedData = Data::WithStreamedUnaryMethod_Get<Data::WithStreamedUnaryMethod_MultiGet<
    Data::WithStreamedUnaryMethod_GetFirst<Data::WithStreamedUnaryMethod_History<Data::Service>>>>;

class DataService final : public StreamedData {
 public:
  explicit DataService(const CallAuthorizer& authorizer) : authorizer_(authorizer) {
    // As the generated code does for a streamed method, but with replies that are encoded already.
    MarkMethodStreamed(
        v1::WatchRequest::descriptor()
            ->file()
            ->FindServiceByName("Data")
            ->FindMethodByName("Watch")
            ->index(),
        new grpc::internal::SplitServerStreamingHandler<v1::WatchRequest, grpc::ByteBuffer>(
            [this](Context* context, WatchStream* stream) {
              return StreamedWatch(context, stream);
            }));
  }

  grpc::Status StreamedGet(Context* context, Unary<v1::GetRequest, v1::GetReply>* call) override {
    return ServeOnce(
        context, *call,
        [&](Core& core, const v1::GetRequest& request, v1::GetReply& reply) -> absl::Status {
          reply.set_index(core.index());
          QS_ASSIGN_OR_RETURN(
              std::optional<StoredEntry> entry,
              request.has_at()
                  ? ReadAt(core, request.key(), request.at())
                  : Read(core, request.key(), OptionsOf(*context, core, request.options())));
          if (!entry) return absl::OkStatus();
          return ToMessage(*std::move(entry), request.options().accept_zstd(),
                           *reply.mutable_value());
        });
  }

  grpc::Status StreamedMultiGet(Context* context,
                                Unary<v1::MultiGetRequest, v1::Page>* call) override {
    return ServeOnce(
        context, *call,
        [&](Core& core, const v1::MultiGetRequest& request, v1::Page& reply) -> absl::Status {
          const std::vector<std::string> keys = KeysOf(request);
          const ReadOptions options = OptionsOf(*context, core, request.options());
          QS_ASSIGN_OR_RETURN(const auto snapshot, FindSnapshot(core, request.snapshot()));
          QS_ASSIGN_OR_RETURN(StoredItems found, snapshot ? snapshot->MultiGet(keys, options)
                                                          : ReadMany(core, keys, options));
          reply.set_index(found.index);
          return ToMessage(std::move(found.items), request.options().accept_zstd(),
                           *reply.mutable_items());
        });
  }

  grpc::Status StreamedGetFirst(Context* context,
                                Unary<v1::GetFirstRequest, v1::GetFirstReply>* call) override {
    return ServeOnce(context, *call,
                     [&](Core& core, const v1::GetFirstRequest& request,
                         v1::GetFirstReply& reply) -> absl::Status {
                       QS_ASSIGN_OR_RETURN(StoredFirst first,
                                           ReadFirst(core, KeysOf(request),
                                                     OptionsOf(*context, core, request.options())));
                       reply.set_index(first.index);
                       if (!first.position) return absl::OkStatus();
                       reply.set_position(*first.position);
                       return ToMessage(std::move(first.entry), request.options().accept_zstd(),
                                        *reply.mutable_value());
                     });
  }

  grpc::Status Scan(Context* context, const v1::ScanRequest* request,
                    grpc::ServerWriter<v1::Page>* writer) override {
    return Serve(context, Right::kRead, [&](CorePointer core) {
      const auto send_all = [&](SnapshotSource& /*snapshot*/, std::unique_ptr<ItemSource> scan,
                                ReplySender& sender) -> absl::Status {
        v1::Page page = FirstPage(*scan, *request);
        do {
          QS_RETURN_IF_ERROR(sender.Send(*writer, std::move(page)));
          QS_ASSIGN_OR_RETURN(page, NextPage(*scan, *request));
        } while (!page.items().empty());
        return absl::OkStatus();
      };
      return RunScan(*context, core, *request, send_all);
    });
  }

  grpc::Status OpenScanner(Context* context, ScannerStream* stream) override {
    return Serve(context, Right::kRead, [&](CorePointer core) {
      v1::ScannerRequest request;
      if (!stream->Read(&request) || !request.has_scan()) return NoRequest();
      v1::ScanRequest range = request.scan();
      const auto send_on_demand = [&](SnapshotSource& snapshot, std::unique_ptr<ItemSource> scan,
                                      ReplySender& sender) -> absl::Status {
        QS_RETURN_IF_ERROR(sender.Send(*stream, FirstPage(*scan, range)));
        const auto read = [&] { return stream->Read(&request); };
        while (true) {
          bool last = false;
          for (uint32_t sent = 0; sent < request.pages() && !last; ++sent) {
            QS_ASSIGN_OR_RETURN(v1::Page page, NextPage(*scan, range));
            last = scan->finished();
            page.set_last(last);
            QS_RETURN_IF_ERROR(sender.Send(*stream, std::move(page)));
          }
          // A shutdown gives a scan time to finish, but does not wait for one that has.
          if (!(last ? authorizer_.AwaitCaller(*context, read) : read())) return absl::OkStatus();
          if (!request.has_scan()) continue;
          // The call may have been open for long, and its caller have lost the right meanwhile.
          QS_RETURN_IF_ERROR(authorizer_.Admit(*context, Right::kRead).status());
          QS_RETURN_IF_ERROR(CheckNotDeposed(*core));
          range = request.scan();
          QS_ASSIGN_OR_RETURN(scan, snapshot.Scan(OptionsOf(*context, *core, range)));
        }
      };
      return RunScan(*context, core, range, send_on_demand);
    });
  }

  grpc::Status OpenSnapshot(Context* context, const v1::OpenSnapshotRequest* request,
                            grpc::ServerWriter<v1::OpenSnapshotReply>* writer) override {
    return Serve(context, Right::kRead, [&](CorePointer core) -> absl::Status {
      QS_ASSIGN_OR_RETURN(std::shared_ptr<SnapshotSource> snapshot,
                          internal::OpenSnapshot(core, FromMessage(request->options())));
      v1::OpenSnapshotReply reply;
      reply.set_snapshot(Runtime::System().RandomId());
      reply.set_index(snapshot->index());
      const SnapshotName name(core.get(), reply.snapshot());
      {
        MutexLock lock(mu_);
        snapshots_[name] = snapshot;
      }
      absl::Status status = writer->Write(reply) ? absl::OkStatus() : CallerLeft();
      while (status.ok() && !core->closed()) {
        Waiter(core->notifier()).SleepUntil(Deadline::After(CallAuthorizer::kRecheckPeriod));
        status = authorizer_.CheckAuthorized(*context);
      }
      MutexLock lock(mu_);
      snapshots_.erase(name);
      return status;
    });
  }

  grpc::Status StreamedWatch(Context* context, WatchStream* stream) {
    return Serve(context, Right::kRead, [&](CorePointer core) -> absl::Status {
      v1::WatchRequest request;
      if (!stream->Read(&request)) return NoRequest();
      WatchOptions options{.prefix = request.prefix(), .keys_only = request.keys_only()};
      if (request.has_after()) options.after = FromMessage(request.after());
      ReplySender sender(limiter_, *context, *core);
      const std::unique_ptr<EventSource> watch = OpenWatch(core, options);
      for (std::optional<Cursor> told = options.after;; told = watch->cursor()) {
        absl::Status welcome = authorizer_.CheckAuthorized(*context);
        welcome.Update(CheckNotDeposed(*core));
        v1::WatchEvent message;
        std::vector<StoredItem> changes;
        if (welcome.ok()) {
          absl::StatusOr<StoredEvent> event =
              watch->Next(Deadline::After(CallAuthorizer::kRecheckPeriod));
          if (event.ok()) {
            message.set_kind(ToMessage(event->kind));
            changes = std::move(event->changes);
          } else if (!absl::IsDeadlineExceeded(event.status())) {
            return event.status();
          } else if (watch->cursor() == told) {
            continue;
          }
        }
        if (watch->cursor()) ToMessage(*watch->cursor(), *message.mutable_cursor());
        QS_ASSIGN_OR_RETURN(
            grpc::ByteBuffer bytes,
            Serialize(std::move(message), std::move(changes), request.accept_zstd()));
        QS_RETURN_IF_ERROR(sender.Send(*stream, std::move(bytes)));
        QS_RETURN_IF_ERROR(welcome);
      }
    });
  }

  grpc::Status WaitFor(Context* context, const v1::WaitForRequest* request,
                       v1::IndexReply* reply) override {
    return Serve(context, Right::kRead, [&](CorePointer core) -> absl::Status {
      const Deadline deadline = Deadline::After(absl::Microseconds(request->timeout_micros()));
      while (true) {
        absl::Status status = core->WaitFor(
            request->index(), std::min(deadline, Deadline::After(CallAuthorizer::kRecheckPeriod)));
        reply->set_index(core->index());
        if (!absl::IsDeadlineExceeded(status) || deadline.passed()) return status;
        QS_RETURN_IF_ERROR(authorizer_.CheckAuthorized(*context));
        QS_RETURN_IF_ERROR(CheckNotDeposed(*core));
      }
    });
  }

  grpc::Status Stats(Context* context, const v1::StatsRequest* /*request*/,
                     v1::StatsReply* reply) override {
    // Also on a deposed root.
    return authorizer_.Serve(*context, Right::kRead, [&](const ReplicationSource& source) {
      return RunIfReached(*context, *source.core(), [&] {
        ToMessage(source.core()->Stats(), *reply);
        return absl::OkStatus();
      });
    });
  }

  grpc::Status StreamedHistory(Context* context,
                               Unary<v1::HistoryRequest, v1::HistoryReply>* call) override {
    return ServeOnce(context, *call,
                     [&](Core& core, const v1::HistoryRequest& request,
                         v1::HistoryReply& reply) -> absl::Status {
                       QS_ASSIGN_OR_RETURN(KeyHistory history,
                                           ReadHistory(core, request.key(), request.limit()));
                       reply.set_horizon(history.horizon);
                       for (Version& version : history.versions) {
                         v1::HistoryReply::Version& added = *reply.add_versions();
                         added.set_index(version.index);
                         if (version.value) added.set_value(*std::move(version.value));
                       }
                       return absl::OkStatus();
                     });
  }

  grpc::Status Diff(Context* context, const v1::DiffRequest* request,
                    grpc::ServerWriter<v1::Difference>* writer) override {
    return Serve(context, Right::kRead, [&](CorePointer core) {
      // Closing the node waits for the diff, so a caller that stops reading must not hold it.
      const StallGuard guard(*context);
      ReplySender sender(limiter_, *context, *core);
      return internal::Diff(
          *core, request->from_index(), request->to_index(), [&](Difference difference) {
            v1::Difference message;
            ToMessage(std::move(difference), message);
            return sender.SendWith(std::move(message), [&](const v1::Difference& owned) {
              return guard.Send(*writer, owned).ok();
            });
          });
    });
  }

  grpc::Status Digest(Context* context, const v1::DigestRequest* request,
                      v1::DigestReply* reply) override {
    return Serve(context, Right::kRead, [&](CorePointer core) -> absl::Status {
      const auto at = request->has_at() ? std::optional(request->at()) : std::nullopt;
      QS_ASSIGN_OR_RETURN(const qs::Digest digest,
                          ComputeDigest(*core, at, [context] { return context->IsCancelled(); }));
      reply->set_index(digest.index);
      reply->set_keys(digest.keys);
      reply->set_hash(digest.hash);
      return absl::OkStatus();
    });
  }

  grpc::Status Write(Context* context, WriteStream* stream) override {
    return Serve(context, Right::kWrite, [&](CorePointer core) -> absl::Status {
      QS_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*core));
      v1::WriteRequest request;
      const auto read = [&] { return stream->Read(&request); };
      for (bool more = read(); more; more = authorizer_.AwaitCaller(*context, read)) {
        RequestId ticket;
        PreparedBatch batch = root->NewBatch();
        QS_RETURN_IF_ERROR(ReceiveBatch(*stream, request, batch, ticket));
        // The caller may have taken its time, and lost the right meanwhile.
        QS_RETURN_IF_ERROR(authorizer_.Admit(*context, Right::kWrite).status());
        v1::IndexReply reply;
        QS_RETURN_IF_ERROR(Answer(root->Write(std::move(batch), ticket), reply));
        if (!stream->Write(reply)) return CallerLeft();
      }
      return absl::OkStatus();
    });
  }

  grpc::Status Revert(Context* context, const v1::RevertRequest* request,
                      v1::IndexReply* reply) override {
    return Serve(context, Right::kWrite, [&](CorePointer core) -> absl::Status {
      QS_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*core));
      return Answer(root->Revert(request->first(), request->last(), RequestIdOf(request->ticket())),
                    *reply);
    });
  }

  grpc::Status GetTicket(Context* context, const v1::TicketRequest* /*request*/,
                         v1::Ticket* reply) override {
    return Serve(context, Right::kWrite, [&](CorePointer core) -> absl::Status {
      QS_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*core));
      QS_ASSIGN_OR_RETURN(const RequestId ticket, root->NewRequestId());
      reply->set_nonce(ticket.nonce);
      reply->set_after(ticket.after);
      return absl::OkStatus();
    });
  }

  grpc::Status ListDatabases(Context* context, const v1::ListDatabasesRequest* /*request*/,
                             v1::ListDatabasesReply* reply) override {
    for (const std::string& name : authorizer_.Readable(*context)) reply->add_names(name);
    if (!reply->names().empty()) return grpc::Status::OK;
    // The caller is refused, and that is reported, as for any other call.
    return authorizer_.Serve(*context, Right::kRead, [](ReplicationSource&) {
      return absl::UnavailableError("the caller's rights have just changed");
    });
  }

 private:
  // With the node in it, a caller admitted to one database cannot read another's snapshot.
  using SnapshotName = std::pair<const Core*, uint64_t>;

  grpc::Status Serve(Context* context, Right right,
                     absl::FunctionRef<absl::Status(CorePointer)> handler) const {
    return authorizer_.Serve(*context, right, [&](const ReplicationSource& source) -> absl::Status {
      if (right == Right::kRead) QS_RETURN_IF_ERROR(CheckNotDeposed(*source.core()));
      return RunIfReached(*context, *source.core(), [&] { return handler(source.core()); });
    });
  }

  template <typename Request, typename Reply, typename Handler>
  grpc::Status ServeOnce(Context* context, Unary<Request, Reply>& call, const Handler& handler) {
    return Serve(context, Right::kRead, [&](CorePointer core) {
      return ReplyOnce(limiter_, *context, *core, call, [&](const Request& request, Reply& reply) {
        return handler(*core, request, reply);
      });
    });
  }

  using SendPages =
      absl::FunctionRef<absl::Status(SnapshotSource&, std::unique_ptr<ItemSource>, ReplySender&)>;

  // Opens the scan that `request` asks for, on the snapshot that it names or else on a new one.
  absl::Status RunScan(Context& context, CorePointer core, const v1::ScanRequest& request,
                       SendPages send) {
    const ScanOptions options = OptionsOf(context, *core, request);
    QS_ASSIGN_OR_RETURN(auto snapshot, FindSnapshot(*core, request.snapshot()));
    const SnapshotName name(core.get(), ScanId(context));
    if (snapshot == nullptr) {
      QS_ASSIGN_OR_RETURN(snapshot, internal::OpenSnapshot(core, options.read));
      MutexLock lock(mu_);
      if (name.second != 0) snapshots_.try_emplace(name, snapshot);
    }
    ReplySender sender(limiter_, context, *core);
    const absl::Cleanup end = [&] { EndScan(name, sender.abandoned()); };
    QS_ASSIGN_OR_RETURN(std::unique_ptr<ItemSource> scan, snapshot->Scan(options));
    return send(*snapshot, std::move(scan), sender);
  }

  // If the server ended the call because its caller `stalled`, the scan's snapshot is kept, so that
  // the caller can resume at the same index. Like any other, it expires if it keeps much replaced
  // data on disk.
  void EndScan(const SnapshotName& name, bool stalled) {
    constexpr size_t kMostStalledScans = 1024;
    if (name.second == 0) return;
    MutexLock lock(mu_);
    std::erase(stalled_scans_, name);
    if (!stalled) {
      snapshots_.erase(name);
      return;
    }
    stalled_scans_.push_back(name);
    if (stalled_scans_.size() <= kMostStalledScans) return;
    snapshots_.erase(stalled_scans_.front());
    stalled_scans_.pop_front();
  }

  // Null for id 0.
  absl::StatusOr<std::shared_ptr<SnapshotSource>> FindSnapshot(const Core& core, uint64_t id) {
    if (id == 0) return nullptr;
    MutexLock lock(mu_);
    if (const auto it = snapshots_.find({&core, id}); it != snapshots_.end()) return it->second;
    return absl::OutOfRangeError(
        "the snapshot is too old: it ended with its connection, or was that of a scan paused "
        "before too many others");
  }

  const CallAuthorizer& authorizer_;
  ReadLimiter limiter_;
  Mutex mu_;
  std::map<SnapshotName, std::shared_ptr<SnapshotSource>> snapshots_ ABSL_GUARDED_BY(mu_);
  std::deque<SnapshotName> stalled_scans_ ABSL_GUARDED_BY(mu_);  // The oldest first.
};

}  // namespace

std::unique_ptr<grpc::Service> NewDataService(const CallAuthorizer& authorizer) {
  return std::make_unique<DataService>(authorizer);
}

}  // namespace qs::internal
