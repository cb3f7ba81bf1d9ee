#include "lib/rpc/client/remote_scan.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/rpc/messages.h"
#include "lib/rpc/server/stalled_call.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// The most pages to ask for at a time. Each request costs a round trip, and a seek has to receive
// and drop the pages that are still on their way.
constexpr uint64_t kMostPagesAhead = 64;

// One call of OpenScanner. Any error ends it, a timeout too.
class ScannerCall : public std::enable_shared_from_this<ScannerCall> {
 public:
  ScannerCall(RemoteNode& node, uint64_t scan_id) : node_(node), context_(node.connection()) {
    if (scan_id != 0) context_.get()->AddMetadata(kScanIdKey, std::to_string(scan_id));
    context_.get()->set_initial_metadata_corked(true);  // It goes with the first request.
    stream_ = node.stub().OpenScanner(context_.get());
  }
  ~ScannerCall() { context_.get()->TryCancel(); }

  // Sends `request` if there is one, and returns the next page.
  absl::StatusOr<v1::Page> Exchange(const std::optional<v1::ScannerRequest>& request,
                                    Deadline deadline) {
    const TimerId timer = Runtime::System().RunAt(deadline, [weak = weak_from_this()] {
      if (const std::shared_ptr<ScannerCall> call = weak.lock()) {
        call->timed_out_ = true;
        call->context_.get()->TryCancel();
      }
    });
    if (request) stream_->Write(*request);  // If this fails, so does the read.
    v1::Page page;
    const bool answered = stream_->Read(&page);
    const grpc::Status ended = answered ? grpc::Status::OK : stream_->Finish();
    Runtime::System().CancelTimer(timer);
    if (answered) return page;
    if (timed_out_) return absl::DeadlineExceededError("no reply in time");
    absl::Status status = context_.Translate(ended);
    status.Update(absl::UnavailableError("the server ended the scan's call"));
    node_.NoteStreamStatus(status);
    return status;
  }

 private:
  RemoteNode& node_;
  CallContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::ScannerRequest, v1::Page>> stream_;
  std::atomic<bool> timed_out_ = false;
};

// Asks for more pages at a time the more it has been given. If the server ends the call because
// the caller paused, the scan makes a new call and goes on where it was, at the same index.
class RemoteScan final : public ItemSource {
 public:
  RemoteScan(std::shared_ptr<RemoteNode> node, const ScanOptions& options, uint64_t snapshot)
      : node_(std::move(node)),
        begin_(options.begin),
        end_(options.end),
        limited_(options.limit != 0),
        id_(snapshot == 0 ? Runtime::System().RandomId() : 0),
        rest_(ToMessage(options)) {
    rest_.set_snapshot(snapshot);
  }

  absl::Status Open(Deadline deadline) {
    node_->connection()->Connect(deadline);
    plain_call_ = nullptr;
    call_ = std::make_shared<ScannerCall>(*node_, id_);
    moved_ = true;
    absl::StatusOr<v1::Page> first = call_->Exchange(NextRequest(), deadline);
    if (absl::IsUnimplemented(first.status())) first = OpenPlainScan(deadline);
    QS_RETURN_IF_ERROR(first.status());
    if (first->last()) return absl::DataLossError("the server ended the scan before it began");
    index_ = first->index();
    rest_.mutable_options()->clear_max_age_micros();  // It applies only to the scan's beginning.
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<StoredItem>> NextPage(Deadline deadline) override {
    if (node_->connection()->closed()) return ClosedError();
    if (finished()) return std::vector<StoredItem>();
    absl::StatusOr<v1::Page> page = Receive(deadline);
    while (page.status().message() == kStalledCall) {
      if (id_ != 0) rest_.set_snapshot(id_);
      QS_RETURN_IF_ERROR(Open(deadline));
      page = Receive(deadline);
    }
    QS_RETURN_IF_ERROR(page.status());
    ++pages_taken_;
    at_end_ = page->last();
    std::vector<StoredItem> items = FromMessage(*page->mutable_items());
    if (items.empty()) {
      if (!at_end_) return absl::DataLossError("the server sent an empty page");
      return items;
    }
    const std::string& key = items.back().key;
    rest_.reverse() ? rest_.set_end(key) : rest_.set_begin(key + '\0');
    rest_.set_limit(rest_.limit() - std::min<uint64_t>(rest_.limit(), items.size()));
    return items;
  }

  bool finished() const override { return at_end_ || (limited_ && rest_.limit() == 0); }

  absl::Status Seek(std::string_view key, size_t unread) override {
    if (node_->connection()->closed()) return ClosedError();
    if (plain_call_ != nullptr) return TooOldTo("seek in a scan");
    if (rest_.reverse()) {
      const std::string after = std::string(key) + '\0';
      rest_.set_end(end_.empty() ? after : std::min(end_, after));
    } else {
      rest_.set_begin(std::string(std::max<std::string_view>(begin_, key)));
    }
    if (limited_) rest_.set_limit(rest_.limit() + unread);
    moved_ = true;
    sought_ = true;
    at_end_ = false;
    pages_taken_ = 0;
    return absl::OkStatus();
  }

  Index index() const override { return index_; }

 private:
  absl::Status TooOldTo(std::string_view what) const {
    return absl::UnimplementedError(
        fmt::format("the server at {} is too old to {}; upgrade it", node_->address(), what));
  }

  // For a server without OpenScanner. It would ignore `reverse`, and send the keys in their order.
  absl::StatusOr<v1::Page> OpenPlainScan(Deadline deadline) {
    if (rest_.reverse()) return TooOldTo("scan in reverse");
    call_ = nullptr;
    plain_call_ = std::make_unique<ReplyStream<v1::Page>>(
        node_->connection(), [&](grpc::ClientContext* context, auto* queue, void* tag) {
          if (id_ != 0) context->AddMetadata(kScanIdKey, std::to_string(id_));
          return node_->stub().AsyncScan(context, rest_, queue, tag);
        });
    return Receive(deadline);
  }

  v1::ScannerRequest NextRequest() {
    // A small limit says how many items the caller wants, unless it skips about.
    const bool wants_all = limited_ && !sought_ && rest_.limit() <= kPageItems;
    pages_owed_ =
        wants_all ? kMostPagesAhead : std::clamp<uint64_t>(pages_taken_ / 2, 1, kMostPagesAhead);
    v1::ScannerRequest request;
    request.set_pages(pages_owed_);
    if (std::exchange(moved_, false)) *request.mutable_scan() = rest_;
    return request;
  }

  absl::StatusOr<v1::Page> Receive(Deadline deadline) {
    if (plain_call_ != nullptr) {
      QS_ASSIGN_OR_RETURN(std::optional<v1::Page> page, node_->Receive(*plain_call_, deadline));
      if (!page) page.emplace().set_last(true);
      return *std::move(page);
    }
    while (true) {
      const auto request = pages_owed_ == 0 ? std::optional(NextRequest()) : std::nullopt;
      QS_ASSIGN_OR_RETURN(v1::Page page, call_->Exchange(request, deadline));
      pages_owed_ = page.last() ? 0 : pages_owed_ - 1;
      if (!moved_) return page;  // Otherwise it was asked for before a seek.
    }
  }

  const std::shared_ptr<RemoteNode> node_;
  const std::string begin_;  // The range that the caller gave, which a seek stays within.
  const std::string end_;
  const bool limited_;
  const uint64_t id_;     // 0 for a scan of a snapshot, which the server keeps anyway.
  v1::ScanRequest rest_;  // Asks for what has yet to come.
  bool moved_ = false;    // The server has yet to be sent `rest_`.
  bool sought_ = false;   // Seek has been called.
  bool at_end_ = false;
  uint64_t pages_taken_ = 0;  // Since the last seek.
  uint32_t pages_owed_ = 0;   // Asked for, and not yet received.
  Index index_ = 0;
  // One of these two is set.
  std::shared_ptr<ScannerCall> call_;
  std::unique_ptr<ReplyStream<v1::Page>> plain_call_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ItemSource>> OpenRemoteScan(std::shared_ptr<RemoteNode> node,
                                                           const ScanOptions& options,
                                                           uint64_t snapshot) {
  auto scan = std::make_unique<RemoteScan>(std::move(node), options, snapshot);
  QS_RETURN_IF_ERROR(scan->Open(Deadline::After(options.read.timeout)));
  return scan;
}

}  // namespace qs::internal
