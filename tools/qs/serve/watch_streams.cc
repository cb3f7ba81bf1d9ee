#include "serve/watch_streams.h"

#include <chrono>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "formats/json.h"
#include "serve/http_api.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Clock = std::chrono::steady_clock;

// A heartbeat moves the client's cursor past other prefixes' writes, and finds a client that left.
constexpr std::chrono::seconds kHeartbeatInterval{5};
constexpr std::chrono::seconds kCatchUpTime(30);
constexpr size_t kPartBytes = size_t{16} << 10;

absl::StatusOr<Cursor> ParseCursor(std::string_view text, const Position& now) {
  if (text == "now") return Cursor{.generation = now.generation, .index = now.index};
  const std::vector<std::string> parts = absl::StrSplit(Absl(text), ':');
  if (parts.size() != 3)
    return Invalid("{} is not now, or a cursor that a watch gave", Quote(text));
  Cursor cursor;
  QS_ASSIGN_OR_RETURN(cursor.generation, ParseCount(parts[0]));
  QS_ASSIGN_OR_RETURN(cursor.index, ParseCount(parts[1]));
  QS_ASSIGN_OR_RETURN(cursor.epoch, ParseCount(parts[2]));
  return cursor;
}

JsonObject Line(std::string_view event, const std::optional<Cursor>& cursor) {
  JsonObject line = JsonObject().Text("event", event);
  if (cursor) {
    line.Number("index", cursor->index)
        .Text("cursor", fmt::format("{}:{}:{}", cursor->generation, cursor->index, cursor->epoch));
  }
  return line;
}

std::string EventLine(WatchEvent event, bool keys_only) {
  using enum WatchEvent::Kind;
  if (event.kind == kReset) return Line("reset", std::nullopt).ToLine();
  if (event.kind == kSynced) return Line("synced", event.cursor).ToLine();
  std::string changes = "[";
  for (Change& change : event.changes) {
    const JsonObject json =
        change.entry ? ItemJson({std::move(change.key), *std::move(change.entry)}, keys_only)
                     : JsonObject().Bytes("key", change.key).Bool("deleted", true);
    changes.append(changes.size() > 1 ? "," : "").append(json.ToString());
  }
  changes += "]";
  return (event.kind == kBatch ? Line("batch", event.cursor) : Line("contents", std::nullopt))
      .Raw("changes", changes)
      .ToLine();
}

}  // namespace

class WatchStreams::Stream final : public BodyParts, public std::enable_shared_from_this<Stream> {
 public:
  Stream(WatchStreams& owner, std::unique_ptr<Watcher> watcher, bool keys_only, Index start_index,
         Clock::time_point end, std::function<absl::Status()> check_access)
      : owner_(owner),
        keys_only_(keys_only),
        start_index_(start_index),
        end_(end),
        check_access_(std::move(check_access)),
        watcher_(std::move(watcher)) {}

  void Next(Give give) override {
    give_ = std::move(give);
    heartbeat_ = Clock::now() + kHeartbeatInterval;
    owner_.Schedule(weak_from_this());
  }

  // Only the server's thread, which calls Next, may call this.
  bool IsDue(Clock::time_point now) const { return now >= heartbeat_ || now >= end_; }

  void Wake() {
    if (parked_.exchange(false)) owner_.Schedule(weak_from_this());
  }

  // Gives a part, or parks until there may be one.
  void Step() {
    // A wake-up can schedule the next step before this one has left OnReady.
    const std::lock_guard lock(step_mu_);
    std::string part;
    absl::Status status = check_access_();
    while (status.ok() && part.size() < kPartBytes) {
      absl::StatusOr<WatchEvent> event = watcher_->Next(absl::ZeroDuration());
      status = event.status();
      if (event.ok()) part += EventLine(*std::move(event), keys_only_);
    }
    const Clock::time_point now = Clock::now();
    const bool is_quiet = absl::IsDeadlineExceeded(status);
    if (!status.ok() && !is_quiet) {
      return Finish(part, Line("error", watcher_->cursor()).Text("message", Message(status)));
    }
    // The timeout never cuts the contents short, since they could not be resumed. It also allows
    // some time for reading or fetching the changes that the node had when the request came.
    const std::optional<Cursor> cursor = watcher_->cursor();
    const bool is_over = is_quiet && cursor && now >= end_ &&
                         (cursor->index >= start_index_ || now >= end_ + kCatchUpTime);
    if (owner_.released_ || is_over) return Finish(part, Line("end", cursor));
    if (part.empty() && now >= heartbeat_) part = Line("heartbeat", watcher_->cursor()).ToLine();
    if (!part.empty()) return std::exchange(give_, nullptr)(std::move(part), false);
    parked_ = true;
    // Should this fail, the heartbeats still poll.
    watcher_->OnReady([this] { Wake(); }).IgnoreError();
  }

 private:
  void Finish(const std::string& part, const JsonObject& last_line) {
    std::exchange(give_, nullptr)(part + last_line.ToLine(), true);
  }

  WatchStreams& owner_;
  const bool keys_only_;
  const Index start_index_;  // The node's, when the request came.
  const Clock::time_point end_;
  const std::function<absl::Status()> check_access_;
  // Next sets these two before it schedules a step, and is not called again until one has given.
  Give give_;
  Clock::time_point heartbeat_ = Clock::time_point::max();
  std::atomic<bool> parked_ = false;
  std::mutex step_mu_;
  // Last, so that its destructor has ended the wake-ups before another member is destroyed.
  const std::unique_ptr<Watcher> watcher_;
};

WatchStreams::~WatchStreams() {
  const std::lock_guard lock(mu_);
  stopped_ = true;
}

absl::StatusOr<HttpResponse> WatchStreams::Open(Node& node, const HttpRequest& request,
                                                std::function<absl::Status()> check_access) {
  QS_RETURN_IF_ERROR(
      request.AllowParameters({"db", "prefix", "after", "keys_only", "max_age", "timeout"}));
  const Position position = node.position();
  WatchOptions options = {.prefix = std::string(request.Parameter("prefix")),
                          .keys_only = Switch(request, "keys_only")};
  if (!request.Parameter("after").empty()) {
    const absl::StatusOr<Cursor> after = ParseCursor(request.Parameter("after"), position);
    QS_RETURN_IF_ERROR(Within("after", after.status()));
    options.after = *after;
  }
  QS_ASSIGN_OR_RETURN(options.max_age,
                      Parameter(request, "max_age", ParseDuration, options.max_age));
  QS_ASSIGN_OR_RETURN(const absl::Duration timeout,
                      Parameter(request, "timeout", ParseDuration, absl::InfiniteDuration()));
  if (!position.ready) return absl::UnavailableError("the node has not caught up yet");
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Watcher> watcher, node.Watch(options));
  const Clock::time_point end = timeout == absl::InfiniteDuration()
                                    ? Clock::time_point::max()
                                    : Clock::now() + absl::ToChronoMilliseconds(timeout);
  const auto stream = std::make_shared<Stream>(*this, std::move(watcher), options.keys_only,
                                               node.index(), end, std::move(check_access));
  HttpResponse response = {.content_type = "application/x-ndjson", .parts = stream};
  Describe(position, response);
  const std::lock_guard lock(mu_);
  streams_.push_back(stream);
  return response;
}

void WatchStreams::Tick() {
  std::vector<std::shared_ptr<Stream>> streams;
  {
    const std::lock_guard lock(mu_);
    streams_.remove_if([&](const std::weak_ptr<Stream>& stream) {
      return streams.emplace_back(stream.lock()) == nullptr;
    });
  }
  const Clock::time_point now = Clock::now();
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream != nullptr && (released_ || stream->IsDue(now))) stream->Wake();
  }
}

void WatchStreams::Schedule(std::weak_ptr<Stream> stream) {
  const std::lock_guard lock(mu_);
  if (stopped_) return;
  readers_.Run([stream = std::move(stream)] {
    if (const std::shared_ptr<Stream> alive = stream.lock()) alive->Step();
  });
}

}  // namespace qs::program
