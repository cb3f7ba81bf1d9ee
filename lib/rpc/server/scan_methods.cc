// Calls that hold a snapshot. Between pages they take no thread.
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "lib/db/local_snapshot.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server/methods.h"
#include "lib/rpc/server/stalled_call.h"

namespace qs::internal {
namespace {

// The name under which to keep the scan's snapshot if its call stalls. 0 if the caller cannot
// resume a scan, or has a snapshot of its own.
uint64_t ScanId(Call& call) {
  uint64_t id = 0;
  return absl::SimpleAtoi(AbslView(Metadata(call.context(), kScanIdKey, "0")), &id) ? id : 0;
}

class ServedScan {
 public:
  explicit ServedScan(Call& call) : call_(call), name_(call.core().get(), ScanId(call)) {}
  ServedScan(const ServedScan&) = delete;
  ServedScan& operator=(const ServedScan&) = delete;
  ~ServedScan() {
    if (snapshot_ != nullptr) call_.server().snapshots.Release(name_, call_.abandoned());
  }

  // Opens the scan on the snapshot that it names, or else on a new one, and sends the empty page
  // that gives its index.
  Coroutine Open(const v1::ScanRequest& range) {
    QS_CO_RETURN_IF_ERROR(call_.Enter(Limit::kSnapshots));
    call_.MeterReads(call_.server().read_memory, ReadLimiter::Replies::kStream);
    QS_CO_RETURN_IF_ERROR(co_await MoveTo(range));
    v1::Page page;
    page.set_index(items_->index());
    page.set_reverse(range.reverse());
    call_.Put(page);
    co_return co_await call_.Send();
  }

  // Goes on with another range of the same snapshot.
  Coroutine MoveTo(const v1::ScanRequest& range) {
    range_ = range;
    const auto open = [this] { return OpenRange(); };
    co_return co_await call_.Work(open);
  }

  // With `mark_last`, the last page says that it is. Without it, an empty page is not sent.
  Coroutine SendPage(bool mark_last) {
    const auto read = [&] { return PutPage(mark_last); };
    QS_CO_RETURN_IF_ERROR(co_await call_.Work(read));
    co_return co_await call_.Send();
  }

  bool finished() const { return items_->finished(); }

 private:
  absl::Status OpenRange() {
    const ScanOptions options =
        FromMessage(range_, ReadOptionsOf(call_, range_.options(), ScanOptions().read));
    SnapshotTable& snapshots = call_.server().snapshots;
    if (snapshot_ == nullptr) {
      QS_ASSIGN_OR_RETURN(snapshot_, snapshots.Find({name_.first, range_.snapshot()}));
    }
    if (snapshot_ == nullptr) {
      QS_ASSIGN_OR_RETURN(snapshot_, OpenSnapshot(call_.core(), options.read));
      snapshots.Add(name_, snapshot_);
    }
    QS_ASSIGN_OR_RETURN(items_, snapshot_->Scan(options));
    return absl::OkStatus();
  }

  absl::Status PutPage(bool mark_last) {
    const Deadline deadline = Deadline::After(FromMessage(range_.options()).timeout);
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items, items_->NextPage(deadline));
    if (items.empty() && !mark_last) return absl::OkStatus();
    v1::Page page;
    page.set_index(items_->index());
    page.set_last(mark_last && finished());
    QS_RETURN_IF_ERROR(
        ToMessage(std::move(items), range_.options().accept_zstd(), *page.mutable_items()));
    call_.Put(page);
    return absl::OkStatus();
  }

  Call& call_;
  const SnapshotTable::Name name_;
  v1::ScanRequest range_;
  std::shared_ptr<SnapshotSource> snapshot_;
  std::unique_ptr<ItemSource> items_;
};

}  // namespace

Coroutine ServeScan(Call& call) {
  v1::ScanRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  ServedScan scan(call);
  QS_CO_RETURN_IF_ERROR(co_await scan.Open(request));
  while (!scan.finished()) QS_CO_RETURN_IF_ERROR(co_await scan.SendPage(/*mark_last=*/false));
  co_return absl::OkStatus();
}

Coroutine ServeOpenScanner(Call& call) {
  v1::ScannerRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  if (!request.has_scan()) co_return absl::InvalidArgumentError("the call has no valid request");
  ServedScan scan(call);
  QS_CO_RETURN_IF_ERROR(co_await scan.Open(request.scan()));
  while (true) {
    bool last = false;
    for (uint32_t sent = 0; sent < request.pages() && !last; ++sent) {
      QS_CO_RETURN_IF_ERROR(co_await scan.SendPage(/*mark_last=*/true));
      last = scan.finished();
    }
    // A shutdown gives a scan time to finish, but does not wait for one that has.
    bool arrived = false;
    QS_CO_RETURN_IF_ERROR(co_await call.TryRead(request, arrived, /*idle=*/last));
    if (!arrived) co_return absl::OkStatus();
    if (!request.has_scan()) continue;
    // The call may have been open for long, and its caller have lost the right meanwhile.
    QS_CO_RETURN_IF_ERROR(call.AdmitReader());
    QS_CO_RETURN_IF_ERROR(co_await scan.MoveTo(request.scan()));
  }
}

Coroutine ServeOpenSnapshot(Call& call) {
  v1::OpenSnapshotRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kSnapshots));
  SnapshotTable& snapshots = call.server().snapshots;
  const SnapshotTable::Name name(call.core().get(), Runtime::System().RandomId());
  const absl::Cleanup release = [&] { snapshots.Release(name, /*stalled=*/false); };
  const auto open = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(std::shared_ptr<SnapshotSource> snapshot,
                        OpenSnapshot(call.core(), FromMessage(request.options())));
    v1::OpenSnapshotReply reply;
    reply.set_snapshot(name.second);
    reply.set_index(snapshot->index());
    snapshots.Add(name, std::move(snapshot));
    call.Put(reply);
    return absl::OkStatus();
  };
  QS_CO_RETURN_IF_ERROR(co_await call.Work(open));
  QS_CO_RETURN_IF_ERROR(co_await call.Send());
  while (true) {
    QS_CO_RETURN_IF_ERROR(call.CheckWelcome());
    QS_CO_RETURN_IF_ERROR(co_await call.Sleep());
  }
}

}  // namespace qs::internal
